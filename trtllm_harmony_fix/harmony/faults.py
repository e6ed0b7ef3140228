"""Every fault, in one table. A fault's code is its name in lower case, and never changes."""

import enum


class Remedy(enum.Enum):
    RECOVER = "read on"  # the tokens can be read in only one way
    STEER = "steer"  # the output is sound, but the request asks for something else
    ASK = "ask again"  # the tokens can be read, but the result may not be what the model meant
    RESUME = "resume, else fail"
    CUT = "end in `length`"
    FAIL = "fail"
    REPORT = "log and count"


_RECOVER, _STEER, _ASK, _RESUME, _CUT, _FAIL, _REPORT = Remedy


class Fault(enum.Enum):
    """What went wrong, and what is done about it."""

    MISSING_START = _RECOVER, "A message began without its start token."
    MISSING_END = _RECOVER, "A message was not closed before the next one began."
    MISSING_MESSAGE_TOKEN = _RECOVER, "A message had no token between its header and its body."
    IRREGULAR_HEADER = _RECOVER, "A header had missing, repeated, glued or unknown words."
    UNUSABLE_CHANNEL = _RECOVER, "A message had no usable channel, so its ending decided what it was."
    WRONG_CHANNEL = _RECOVER, "A call or an answer was on a channel meant for something else."
    WRONG_TERMINATOR = _RECOVER, "A message ended with the wrong token for its kind."
    STRAY_TOKENS = _RECOVER, "Tokens that belong to no message were dropped."
    EMPTY_MESSAGE = _RECOVER, "A message with no body was dropped."
    FOREIGN_ROLE = _RECOVER, "A message written as the user, the system or a tool was dropped."
    INVALID_UTF8 = _RECOVER, "Bytes that make no character were replaced with U+FFFD."
    EMPTY_ARGUMENTS = _RECOVER, "A call had no body and its tool requires nothing, so its arguments are {}."
    TRAILING_BRACKETS = _RECOVER, "Closing brackets after a call's complete arguments were cut."
    BROKEN_WRAPPER = _RECOVER, "A free-form call looked like broken JSON around its text, and was read as written."
    CALL_AFTER_STOP = _RECOVER, "A further call followed the stop token, and was kept."
    TEXT_AFTER_STOP = _RECOVER, "Output after the stop token was dropped."
    QUOTED_TOKEN = _RECOVER, "A framing token stood inside an answer or an argument, and was read as its text."
    EXTRA_CALL = _RECOVER, "A further call was dropped, because parallel_tool_calls is false."
    BUDGET_NOT_ENFORCED = _RECOVER, "Reasoning ran past its budget, because the turn could not be submitted again."
    SCHEMA_CHECK_FAILED = _RECOVER, "A value could not be checked against its schema, and was delivered as written."
    GRAMMAR_FAILED = _RECOVER, "The engine could not hold a call to its tool's schema, so it was written freely."

    BUDGET_REACHED = _STEER, "The model's reasoning reached the request's budget."
    CALL_REQUIRED = _STEER, "The model did not make the call that tool_choice requires."

    IN_DOUBT = _ASK, "Damage may have changed a call or a JSON answer, or stopped the turn before its call."

    MISSING_RECIPIENT = _RESUME, "The model made a call, or wrote JSON that may be one, with no readable tool name."
    AMBIGUOUS_RECIPIENT = _RESUME, "The model named two different tools in one call."
    UNKNOWN_TOOL = _RESUME, "The model called a tool that the request did not offer."
    CALL_NOT_ALLOWED = _RESUME, "The model made a call although the request allows none."
    MISSING_ARGUMENTS = _RESUME, "The model named a tool but wrote no arguments for it."
    INVALID_ARGUMENTS = _RESUME, "The arguments of the model's call are not one JSON object."
    ARGUMENTS_BREAK_SCHEMA = _RESUME, "The arguments of the model's call do not fit the strict tool's schema."
    NO_ANSWER = _RESUME, "The model stopped with neither an answer nor a call."
    TOKEN_LOOP = _RESUME, "The model emitted a long run that says nothing: token 0 (!), white space, headers or junk."
    REASONING_LOOP = _RESUME, "The model's reasoning repeated itself exactly, at length."
    INVALID_ANSWER = _RESUME, "The model's answer is not the JSON that the request asks for."

    RESUME_TOO_LONG = _CUT, "Resuming the turn needs a longer prompt than the engine accepts."
    REQUEST_REFUSED = _FAIL, "The engine refused the request."
    ENGINE_ERROR = _FAIL, "The engine failed or dropped the request."
    SERVER_STOPPING = _FAIL, "The server was told to stop before the turn could finish."
    INTERNAL_ERROR = _FAIL, "trtllm-harmony-fix itself failed."

    CALL_LEFT_AS_TEXT = _REPORT, "Another model's reply has no call, but its text holds the markup of one."

    def __init__(self, remedy: Remedy, meaning: str) -> None:
        self.remedy = remedy
        self.meaning = meaning
        self.code = self.name.lower()
        self.is_steering = remedy is Remedy.STEER

    @property
    def is_damage(self) -> bool:
        """Whether the fault counts as damage. It does not if the request or this package, not the model, caused it."""
        return not self.is_steering and self not in _SOUND


_SOUND = frozenset(
    {
        Fault.EXTRA_CALL,
        Fault.BUDGET_NOT_ENFORCED,
        Fault.SCHEMA_CHECK_FAILED,
        Fault.GRAMMAR_FAILED,
        Fault.RESUME_TOO_LONG,
        Fault.REQUEST_REFUSED,
    }
)
