"""What a request, and the server's settings, ask of a turn."""

from dataclasses import dataclass, field

from ..harmony.argument_stream import TRAIL
from ..harmony.prompt import JsonFormat
from ..harmony.tools import ToolSet
from .repetition import LOOP_LIMITS, LoopLimits

HOLD_ARGUMENTS = 64


@dataclass(frozen=True)
class TurnOptions:
    tools: ToolSet = field(default_factory=ToolSet)
    answer_format: JsonFormat | None = None
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    max_tokens: int | None = None
    ignore_eos: bool = False
    reasoning_budget: int | None = None
    streamed: bool = False
    prefill: str = ""  # the start of the answer, which the client has written
    passes_on_bad_json: bool = True  # False where the dialect can carry only an object
    resumes: int = 2
    hold_arguments: int | None = None  # the tokens after which a call streams; None sends every call whole
    trail: int = TRAIL  # the tokens by which streamed arguments are behind the model
    has_grammar: bool = False  # the engine can hold a call to its tool's schema
    loop_limits: LoopLimits | None = LOOP_LIMITS  # None never cuts reasoning
    legacy: bool = False  # read by the first edition of the rules, so that an old capture gives what it gave
