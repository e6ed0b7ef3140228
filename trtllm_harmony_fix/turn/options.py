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
    passes_on_bad_json: bool = True  # False if the client's API can carry arguments only as a JSON object
    resumes: int = 2
    hold_arguments: int | None = None  # a call streams once it is this many tokens long; None sends calls whole
    trail: int = TRAIL  # how many tokens streamed arguments lag behind the model
    has_grammar: bool = False  # the engine can constrain a call's arguments to the tool's schema
    loop_limits: LoopLimits | None = LOOP_LIMITS  # None turns off the detection of reasoning loops
    legacy: bool = False  # parse by edition 1 of the rules, so that an old capture replays unchanged
