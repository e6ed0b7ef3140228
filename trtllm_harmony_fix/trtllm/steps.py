"""Takes the new tokens from an engine result.

With postprocess workers, one of them imports `take_step` by name and runs it.
"""

from typing import Any, NamedTuple

from ..harmony.tokens import is_ordinary


class StepOutput(NamedTuple):
    outputs: list[tuple[list[int], str | None]]  # for each choice, its new tokens and its finish reason
    cached_tokens: int
    engine_steps: int  # the engine's steps so far; with a stream interval, one output covers several


def take_step(result: Any, args: Any) -> StepOutput:
    """The tokens that each choice has gained since the last call.

    `args` lasts as long as the request, so it holds the cursors. Upstream's own list of new tokens can be stale or
    skipped.
    """
    cursors: dict[int, int] = vars(args).setdefault("harmony_cursors", {})
    outputs = []
    for index, output in enumerate(result.outputs):
        tokens = list(output.token_ids[cursors.get(index, 0) :])
        cursors[index] = len(output.token_ids)
        stop = output.stop_reason
        if isinstance(stop, int) and not is_ordinary(stop) and tokens[-1:] != [stop]:
            tokens.append(stop)  # upstream strips the stop token
        outputs.append((tokens, output.finish_reason))
    return StepOutput(outputs, getattr(result, "cached_tokens", 0) or 0, getattr(result, "decoding_iter", 0) or 0)
