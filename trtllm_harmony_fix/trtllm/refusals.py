"""Tells the engine's refusal of a bad request from a failure of the engine. Upstream raises one class for both."""

import re

from ..turn.engine import PromptTooLong, Refusal

_TOO_LONG = (
    re.compile(r"(?P<setting>max_seq_len) \((?P<limit>\d+)\) - `splited_prompt_len` \((?P<tokens>\d+)"),
    re.compile(r"length \((?P<tokens>\d+).*(?:exceed|greater than) `?(?P<setting>max_\w+)`? \((?P<limit>\d+)"),
    re.compile(r"maximum context length is (?P<limit>\d+) tokens.*?(?P<tokens>\d+)"),
)
_FIELD_OF_OPTION = {"min_length": "min_tokens", "embedding_bias": "logit_bias", "beam width": "best_of"}
_OPTION = re.compile(
    r"\b(min_p|top_[kp](?:_min|_decay)?|temperature|(?:min|max)_tokens|min_length|(?:embedding|logit)_bias|\w+_penalty"
    r"|\w*logprobs|bad_words|no_repeat_ngram_size|best_of|beam width)\b"
)
_OF_THE_REQUEST = re.compile(r"disable speculative decoding|Token ID out of range|Guided decoding error")
_OF_THE_MACHINE = re.compile(
    r"cuda|cublas|nccl|nvrtc|kernel|\bsm[ _]?(?:version|\d)|\bgpu|out of memory|\bmoe|expert", re.I
)


def as_refusal(error: Exception, *, on_submitting: bool = False) -> Refusal | PromptTooLong | None:
    """The error as a refusal of the request, or None if the engine itself failed.

    A doubtful error counts as the engine's failure, which is logged and invites a retry.
    """
    text = str(error)
    if found := next(filter(None, (pattern.search(text) for pattern in _TOO_LONG)), None):
        return PromptTooLong(int(found["tokens"]), int(found["limit"]), found.groupdict().get("setting", "max_seq_len"))
    if _OF_THE_REQUEST.search(text):
        return refusal_of(text)
    # Before the request leaves this process, these two classes mean that it failed a check.
    failed_check = on_submitting and (isinstance(error, ValueError) or type(error).__name__ == "RequestError")
    is_about_option = _OPTION.search(text) and re.search("support|must|requir|Assertion", text)
    return refusal_of(text) if (failed_check or is_about_option) and not _OF_THE_MACHINE.search(text) else None


def refusal_of(text: str) -> Refusal:
    option = _OPTION.search(text)
    return Refusal(text, _FIELD_OF_OPTION.get(option[1], option[1]) if option else None)
