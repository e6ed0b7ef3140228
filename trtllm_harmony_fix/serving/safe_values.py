"""Values that upstream's request classes let through, and that would wedge or kill its engine."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from ..api.body import Array, BodyPart
from ..api.errors import BadRequest
from ..api.fields import StopStrings
from ..api.limits import MAX_LOGPROBS, MAX_STOPS
from .facts import EngineFacts

_LARGEST_FLOAT32 = 3.4e38
_SWITCH = TypeAdapter(bool)


def _within_float32(number: float) -> float:
    if abs(number) > _LARGEST_FLOAT32:
        raise ValueError(f"must be between -{_LARGEST_FLOAT32} and {_LARGEST_FLOAT32}")
    return number


def _switch_as_count(given: Any) -> Any:
    """On chat `logprobs` is a switch, which may be spelt "yes". On /v1/completions it is a count."""
    try:
        return int(_SWITCH.validate_python(given))
    except ValidationError:
        return given


# The engine uses 32-bit floats, in which a larger number would become infinite.
_Number = Annotated[float, AfterValidator(_within_float32)]
_Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
_Ranks = Annotated[int, Field(le=MAX_LOGPROBS)]
_Logprobs = Annotated[_Ranks, BeforeValidator(_switch_as_count)]


class _Handover(BodyPart):
    model_config = ConfigDict(from_attributes=True)
    disagg_request_id: Annotated[int | None, Field(ge=0)] = None  # a negative id is a signal to the engine's loop


class SafeValues(BodyPart):
    """The fields of a request whose values could harm the engine, with their limits.

    Values are coerced as upstream's classes do it, so "5" and 5.0 are both 5, and "nan" is refused.
    """

    n: int = 1
    best_of: int = 0
    use_beam_search: bool = False
    temperature: _Number = 1
    top_p: _Number = 1
    top_p_min: _Number = 0
    min_p: _Number = 0
    presence_penalty: _Number = 0
    frequency_penalty: _Number = 0
    repetition_penalty: _Number = 1
    length_penalty: _Number = 1
    logprobs: _Logprobs = 0
    top_logprobs: _Ranks = 0
    disaggregated_params: _Handover | None = None
    stop: StopStrings = []  # noqa: RUF012 (pydantic copies it)
    stop_token_ids: Annotated[Array[_Int32], Field(max_length=MAX_STOPS)] = []  # noqa: RUF012


def check_sequences(asked: SafeValues, facts: EngineFacts) -> None:
    """Refuses an engine request with more sequences than a batch can hold.

    It would never be scheduled, and all requests behind it would wait for ever.
    """
    field, count = ("best_of", asked.best_of) if asked.best_of > asked.n else ("n", asked.n)
    if asked.use_beam_search and count == facts.beam_width:
        return  # beams share one place in the batch
    if facts.batch_size and count > facts.batch_size:
        problem = f"must be at most {facts.batch_size} here, the server's max_batch_size. Send several requests."
        raise BadRequest(field, problem)
