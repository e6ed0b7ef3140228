"""The most that one request may hold. Each is far above what real clients send, and docs/reference.md states it."""

from .errors import BadRequest

MAX_BYTES = 32 << 20
MAX_DEPTH = 100
MAX_VALUES = 400_000  # in the body's JSON; a full context as token ids is a third of that
MAX_CONTAINERS = 60_000  # values that are objects or arrays
MAX_DIGITS = 1_000  # in one integer, because parsing an integer takes quadratic time
MAX_FIELDS = 1_000  # at the top level of the body
MAX_MESSAGES = 20_000
MAX_PROMPTS = 2_048  # of one request to /v1/completions
MAX_LOGPROBS = 1_000  # for each token; upstream decodes every one of them in the server's event loop
MAX_TOOLS = 5_000
# The limit on prompt tokens times choices, because each choice hands the engine the whole prompt.
MAX_TOKENS_OF_CHOICES = 2_000_000
MAX_STOPS, MAX_STOP_CHARACTERS = 256, 8_192  # every stop string is searched for at every step
MAX_GRAMMAR_CHARACTERS = 256 << 10  # as JSON
# Processor time to compile one grammar. The engine compiles between two steps, so other requests wait.
MAX_GRAMMAR_SECONDS = 2.0
# Characters of JSON in the request's fields that a reply of /v1/responses repeats and stores.
MAX_ECHOED_FIELD, MAX_ECHO = 64 << 10, 4 << 20


def too_large(field: str | None, problem: str) -> BadRequest:
    return BadRequest(field, problem, code="request_too_large")
