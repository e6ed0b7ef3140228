"""Runs a capture through the turn runner, and describes what happened for people or for programs."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click

from ..api.tools import parsed_arguments
from ..base.terminal import printable
from ..harmony.events import Kind
from ..serving.capture import Capture
from ..turn.engine import Submission
from ..turn.recorded import RecordedEngine
from ..turn.result import Event, TurnError, TurnResult, text_in
from ..turn.runner import Turn
from ..turn.schemas import SchemaChecker

_MAX_STEPS_SHOWN = 40
_MAX_STEP_WIDTH = 400


@dataclass
class Explanation:
    capture: Capture
    turn: Turn
    submissions: list[Submission]
    events: list[Event]
    ending: TurnResult | TurnError

    def to_json(self) -> dict[str, Any]:
        result = self.ending if isinstance(self.ending, TurnResult) else None
        outcome = self.turn.history.outcome
        return {
            "outcome": outcome and outcome.value,
            "reasoning": text_in(self.events, Kind.REASONING) or None,
            "content": (result and result.content) or None,
            "tool_calls": [{"name": c.name, "arguments": parsed_arguments(c.arguments)} for c in result.calls]
            if result
            else [],
            "finish_reason": result and result.finish_reason,
            "faults": [fault.code for fault in self.turn.history.faults],
        }

    def token_lines(self) -> Iterator[str]:
        spell = self.turn.vocabulary.spell
        for number, steps in enumerate(self.capture.attempts):
            if number < len(self.submissions) and (prefix := self.submissions[number].prefix):
                continued = printable("".join(map(spell, prefix)))
                yield f"  submitted again, the prompt now ending: {click.style(continued[-_MAX_STEP_WIDTH:], dim=True)}"
            hidden = range(_MAX_STEPS_SHOWN // 2, len(steps) - _MAX_STEPS_SHOWN // 2)
            for index, step in enumerate(steps):
                if index not in hidden:
                    tokens = printable("·".join(map(spell, step.tokens)))
                    if len(tokens) > _MAX_STEP_WIDTH:
                        tokens = f"{tokens[: _MAX_STEP_WIDTH // 2]} … {tokens[-_MAX_STEP_WIDTH // 2 :]}"
                    yield f"  step {index + 1:>2}  {tokens}"
                elif index == hidden.start:
                    yield f"  … {len(hidden)} more steps"

    def fault_lines(self) -> Iterator[str]:
        for fault, position in self.turn.history.faults.items():
            yield f"  {click.style(fault.code, fg='yellow')} at token {position}: {fault.meaning}"

    def result_lines(self) -> Iterator[str]:
        summary = self.to_json()
        for key in ("reasoning", "content"):
            if summary[key]:
                yield f"  {key}: {printable(summary[key])}"
        if isinstance(self.ending, TurnError):
            yield f"  error: {self.ending.fault.code}"
            return
        for call in self.ending.calls:
            yield f"  call: {printable(call.name)} {printable(call.arguments)}"
        yield f"  finish_reason: {self.ending.finish_reason}"


def explain(capture: Capture) -> Explanation:
    # The explanation shows every fault, so the log need not print them too.
    logging.getLogger(__name__.partition(".")[0]).addHandler(logging.NullHandler())

    engine, events = RecordedEngine(capture.attempts), list[Event]()
    with contextlib.closing(SchemaChecker()) as checker:
        turn = Turn(engine, capture.vocabulary(), capture.options, checker)
        try:
            return Explanation(capture, turn, engine.submissions, events, asyncio.run(turn.run(events.extend)))
        except TurnError as error:
            return Explanation(capture, turn, engine.submissions, events, error)
