"""Every fault, in one table. A fault's code is its name in lower case, and never changes."""

import enum


class Fault(enum.Enum):
    """What went wrong, and whether the turn can still be read without guessing."""

    MISSING_START = True, "A message began without <|start|>."
    MISSING_END = True, "A message was not closed before the next one began."
    MISSING_MESSAGE_TOKEN = True, "A message had no <|message|> between its header and its body."
    IRREGULAR_HEADER = True, "A header had missing, repeated, glued or unknown words."
    UNUSABLE_CHANNEL = True, "A message had no usable channel, so its ending decided what it was."
    WRONG_CHANNEL = True, "A call or an answer was on a channel meant for something else."
    WRONG_TERMINATOR = True, "A message ended with the wrong token for its kind."
    STRAY_TOKENS = True, "Tokens that belong to no message were dropped."
    EMPTY_MESSAGE = True, "A message with no body was dropped."
    FOREIGN_ROLE = True, "A message written as the user, the system or a tool was dropped."
    INVALID_UTF8 = True, "Bytes that make no character were replaced with U+FFFD."
    EMPTY_ARGUMENTS = True, "A call had no body and its tool requires nothing, so its arguments are {}."
    TRAILING_BRACKETS = True, "Closing brackets after a call's complete arguments were cut."
    CALL_AFTER_STOP = True, "A further call followed the stop token, and was kept."
    TEXT_AFTER_STOP = True, "Output after the stop token was dropped."

    MISSING_RECIPIENT = False, "The model made a call with no readable tool name."
    AMBIGUOUS_RECIPIENT = False, "The model named two different tools in one call."
    UNKNOWN_TOOL = False, "The model called a tool that the request did not offer."
    CALL_NOT_ALLOWED = False, "The model made a call although the request allows none."
    MISSING_ARGUMENTS = False, "The model named a tool but wrote no arguments for it."
    INVALID_ARGUMENTS = False, "The arguments of the model's call are not one JSON object."
    NO_ANSWER = False, "The model stopped with neither an answer nor a call."
    TOKEN_LOOP = False, "The model emitted a long run of token 0 (!)."
    INVALID_ANSWER = False, "The model's answer is not the JSON that the request asks for."
    ENGINE_ERROR = False, "The engine failed or dropped the request."

    def __init__(self, recoverable: bool, meaning: str) -> None:
        self.recoverable = recoverable
        self.meaning = meaning
        self.code = self.name.lower()
