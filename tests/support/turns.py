"""Runs turns in this process, against a model that is a function of the prompt."""

import asyncio
import dataclasses
import itertools
from dataclasses import dataclass

from cpu_rig import model
from support.harmony import TOOLS
from trtllm_harmony_fix.api.chat_request import parse_chat
from trtllm_harmony_fix.harmony.events import Text
from trtllm_harmony_fix.harmony.tokens import RETURN, STOP_TOKENS, Vocabulary
from trtllm_harmony_fix.turn.engine import Step
from trtllm_harmony_fix.turn.options import HOLD_ARGUMENTS
from trtllm_harmony_fix.turn.result import TurnError
from trtllm_harmony_fix.turn.runner import Turn
from trtllm_harmony_fix.turn.schemas import SchemaChecker

VOCABULARY = Vocabulary.of(model.ENCODING)
CHECKER = SchemaChecker()


def options_of(fields, **settings):
    hold = settings.pop("hold_arguments", HOLD_ARGUMENTS)
    settings["hold_arguments"] = hold if fields.get("stream") else None
    options = parse_chat({"messages": [{"role": "user", "content": "Hi"}]} | fields, "m").request.options
    return dataclasses.replace(options, **settings)


def healthy(**intent):
    return lambda prefix: model._continue(intent, prefix)


def stubborn(prefix):
    return model.LOOP


def the_same_again(first):
    return lambda prefix: model.write_again(first, prefix)


class FunctionEngine:
    """Emits `first` for the bare prompt, and `later(prefix)` for a longer one. With no `later` it takes none."""

    speculates = True

    def __init__(self, first, later, sizes, room=None, stops=True, grammar_error=None):
        self.grammar_error, self.can_resubmit = grammar_error, later is not None
        self.first, self.later, self.sizes, self.room, self.stops = first, later, sizes, room, stops
        self.submissions, self.prefixes, self.running, self.generated = [], [], set(), 0

    def fits(self, prefix_length):
        return self.room is None or prefix_length <= self.room

    def submit(self, submission):
        assert not self.running, "the last attempt was not aborted"
        assert submission.max_tokens is None or submission.max_tokens > 0
        assert self.fits(len(submission.prefix))
        if submission.arguments_schema and self.grammar_error:
            return _Failing(self.grammar_error)
        self.submissions.append(submission)
        self.prefixes.append(model.ENCODING.decode(list(submission.prefix)))
        output = self.later(self.prefixes[-1]) if submission.prefix else self.first
        return _Attempt(self, model.encode(output) if isinstance(output, str) else list(output), submission.max_tokens)


class _Failing:
    def __init__(self, error):
        self.error = error

    def __aiter__(self):
        return self

    async def __anext__(self):
        raise self.error

    def abort(self):
        pass


class _Attempt:
    def __init__(self, engine, tokens, max_tokens):
        if engine.stops:
            tokens = [*tokens, RETURN]
            tokens = tokens[: next(i for i, token in enumerate(tokens) if token in STOP_TOKENS) + 1]
        self.finish = "length" if max_tokens and len(tokens) > max_tokens else "stop"
        self.engine, self.tokens = engine, tokens[:max_tokens]
        engine.running.add(self)

    async def __aiter__(self):
        start = 0
        for size in itertools.cycle(self.engine.sizes):
            batch, start = self.tokens[start : start + size], start + size
            self.engine.generated += len(batch)
            yield Step(batch, self.finish if start >= len(self.tokens) else None)

    def abort(self):
        self.engine.running.discard(self)


@dataclass
class Played:
    turn: Turn
    engine: FunctionEngine
    sent: list
    result: object = None
    error: TurnError | None = None

    @property
    def calls(self):
        return [(call.name, call.arguments) for call in self.result.calls] if self.result else []

    def sent_text(self):
        return [event.text for event in self.sent if isinstance(event, Text)]

    @property
    def faults(self):
        return [fault.code for fault in self.turn.history.faults]

    @property
    def code(self):
        return self.error and self.error.fault.code

    def summary(self):
        text = self.result and (
            self.result.reasoning,
            self.result.content,
            self.result.finish_reason,
            self.result.tokens,
        )
        return text, self.calls, self.code, self.faults, self.engine.prefixes


def play(
    first, later=stubborn, *, sizes=(6,), resumes=2, room=None, stops=True, settings=(), grammar_error=None, **fields
):
    engine = FunctionEngine(first, later, sizes, room, stops, grammar_error)
    options = options_of({"tools": TOOLS} | fields, resumes=resumes, **dict(settings))
    played = Played(Turn(engine, VOCABULARY, options, CHECKER), engine, [])

    async def run():
        try:
            played.result = await played.turn.run(played.sent.extend)
        except TurnError as error:
            played.error = error

    asyncio.run(run())
    if played.result:
        played.sent += played.result.last_events
    assert not engine.running
    assert played.code not in ("internal_error", "engine_error"), played.error.__cause__
    assert len(set(engine.prefixes)) == len(engine.prefixes), "a prompt was submitted twice"
    return played
