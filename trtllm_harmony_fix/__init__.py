"""Serve gpt-oss on TensorRT-LLM without losing tool calls.

The public surface is `apply`, `undo` and the two commands. Every module inside the package is private.
"""

__version__ = "0.3.0"
__all__ = ["apply", "undo"]


def apply() -> dict[str, str]:
    """Install the hooks and the guard. Call it before building the `LLM` and the `OpenAIServer`; twice is harmless.

    Settings come from the TRTLLM_HARMONY_* variables. Returns each server hook's state: applied, skipped or unfit.
    Raises RuntimeError if TensorRT-LLM is missing or the guard does not fit it, and ValueError for a bad setting.
    """
    from .app.start import start_for_a_program

    return start_for_a_program()


def undo() -> None:
    """Put back what `apply` replaced. A server that is already built keeps its middleware."""
    from .app.start import stop

    stop()
