"""Serve gpt-oss on TensorRT-LLM without losing tool calls.

The public surface is `apply`, `undo` and the two commands. Every module inside the package is private.
"""

__version__ = "0.2.0"
__all__ = ["apply", "undo"]


def apply() -> dict[str, str]:
    """Install the hooks and the guard. Call it before building the `LLM` and the `OpenAIServer`; twice is harmless.

    Settings come from the TRTLLM_HARMONY_* variables. Returns each server hook's state: applied, skipped or unfit.
    Raises RuntimeError if TensorRT-LLM is missing or the guard does not fit it, and ValueError for a bad setting.
    """
    from .app.start import start, watch_the_command, with_enforceable_keys

    process = start()
    process.apply("front-ends")  # the program may go on to run trtllm-serve
    if process.settings.api_key:
        watch_the_command(process, lambda arguments: with_enforceable_keys(process.settings, arguments))
    return {hook["name"]: hook["state"] for hook in process.report()}


def undo() -> None:
    """Put back what `apply` replaced. A server that is already built keeps its middleware."""
    from .app.start import stop

    stop()
