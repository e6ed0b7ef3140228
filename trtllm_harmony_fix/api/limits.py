"""The most that one request may hold. Each is far above what real clients send, and docs/reference.md states it."""

from .errors import BadRequest

MAX_BYTES = 32 << 20
MAX_DEPTH = 100
MAX_VALUES = 400_000  # in the body's JSON; a full context as token ids is a third of that
MAX_CONTAINERS = 60_000  # those of them that are objects or arrays
MAX_DIGITS = 1_000  # of an integer, which takes quadratic time to read
MAX_FIELDS = 1_000  # of the body itself
MAX_MESSAGES = 20_000
MAX_PROMPTS = 2_048  # of one request to /v1/completions
MAX_LOGPROBS = 1_000  # for each token; upstream decodes every one of them in the server's event loop
MAX_TOOLS = 5_000
MAX_TOKENS_OF_CHOICES = 2_000_000  # each choice hands the engine the whole prompt
MAX_STOPS, MAX_STOP_CHARACTERS = 256, 8_192  # each is searched for at every step
MAX_GRAMMAR_CHARACTERS = 256 << 10  # as JSON
MAX_GRAMMAR_SECONDS = 2.0  # of processor time to compile one, which the engine does between two steps
MAX_ECHOED_FIELD, MAX_ECHO = 64 << 10, 4 << 20  # characters of JSON; a response repeats them, and is stored


def too_large(field: str | None, problem: str) -> BadRequest:
    return BadRequest(field, problem, code="request_too_large")
