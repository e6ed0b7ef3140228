"""Plans what follows a halt: whether to resume, which messages to keep, and what to add to the prompt.

These are pure functions over one table of policies.
"""

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..harmony import render
from ..harmony.events import Doubt, Halt, Kind, Progress, Segment
from ..harmony.faults import Fault
from ..harmony.render import HEADERS, Parts
from ..harmony.tokens import Vocabulary
from ..harmony.tools import ToolSet
from .engine import Submission
from .options import TurnOptions

MAX_NOTE_DETAIL = 600  # characters
BUDGET_STEERS = 4


class ResumePolicy(NamedTuple):
    header: Literal["free", "answer", "any call", "same call", "narrowing"]  # how the next message begins
    # When the note is added: "at once" if a sound header alone would lead the model to the same mistake.
    noted: Literal["at once", "if repeated"]
    note: str  # written into the analysis channel, in the model's own voice; the client never sees it


_POLICIES = {
    Fault.BUDGET_REACHED: ResumePolicy(
        "narrowing", "if repeated", "There is no more time to think. I must respond now."
    ),
    Fault.CALL_REQUIRED: ResumePolicy("any call", "if repeated", "I must call a function now."),
    Fault.IN_DOUBT: ResumePolicy("same call", "if repeated", "Let me go on."),
    Fault.MISSING_RECIPIENT: ResumePolicy(
        "any call", "if repeated", "A call must name one function. The functions are: {tools}."
    ),
    Fault.AMBIGUOUS_RECIPIENT: ResumePolicy(
        "any call", "if repeated", "A call must name exactly one function. The functions are: {tools}."
    ),
    Fault.UNKNOWN_TOOL: ResumePolicy("free", "at once", "That tool does not exist. The only tools are: {tools}."),
    Fault.CALL_NOT_ALLOWED: ResumePolicy(
        "answer", "if repeated", "I cannot call tools here. I must write my reply as text."
    ),
    Fault.MISSING_ARGUMENTS: ResumePolicy("same call", "if repeated", "The call to {tool} needs its arguments."),
    Fault.INVALID_ARGUMENTS: ResumePolicy(
        "free", "at once", "My arguments for {tool} were not one valid JSON object. I must write them correctly."
    ),
    Fault.ARGUMENTS_BREAK_SCHEMA: ResumePolicy(
        "free", "at once", "My arguments for {tool} did not fit its schema. {detail}"
    ),
    Fault.NO_ANSWER: ResumePolicy("free", "if repeated", "I have not responded yet. I must do so now."),
    Fault.TOKEN_LOOP: ResumePolicy("same call", "if repeated", "Let me go on."),
    Fault.REASONING_LOOP: ResumePolicy("free", "at once", "I am repeating myself. I must stop and respond now."),
    Fault.INVALID_ANSWER: ResumePolicy(
        "answer", "at once", "The answer must be valid JSON alone, with no other text and no code fence. {detail}"
    ),
}
# The policy for a message that may have been a call with no name, or only a remark.
_MAYBE_A_CALL = ResumePolicy("free", "at once", "I must either call a function by its name, or give my final answer.")


class Decision(enum.Enum):
    STEER = enum.auto()  # submit again, without counting towards the limit on resumes
    RESUME = enum.auto()
    GIVE_UP = enum.auto()


@dataclass(frozen=True)
class AttemptPlan:
    """The plan for one engine request, with the record of earlier ones that is needed to plan the next."""

    submission: Submission
    start: Progress
    header: Parts = ()
    resumes: int = 0
    budget_steers: int = 0
    has_forced_call: bool = False
    notes: tuple[tuple[int, Segment], ...] = ()  # notes to the model, each with the number of segments before it
    # The doubts that the model was asked about, each with the number of calls before it.
    doubts: frozenset[tuple[int, Doubt]] = frozenset()
    # The prefixes already tried; none is sent twice, because greedy decoding would give the same output.
    submitted: frozenset[tuple[int, ...]] = frozenset()


def _policy_for(halt: Halt) -> ResumePolicy:
    return _MAYBE_A_CALL if halt.fault is Fault.MISSING_RECIPIENT and not halt.had_begun else _POLICIES[halt.fault]


def is_broken_framing(halt: Halt) -> bool:
    """Whether the halt is the kind of damage that a faulty kernel causes. A healthy model makes the others too."""
    broken = (Fault.AMBIGUOUS_RECIPIENT, Fault.MISSING_ARGUMENTS, Fault.INVALID_ARGUMENTS, Fault.NO_ANSWER)
    is_nameless_call = halt.fault is Fault.MISSING_RECIPIENT and halt.had_begun
    return halt.fault in (*broken, Fault.TOKEN_LOOP, Fault.IN_DOUBT) or is_nameless_call


def is_mid_stream(halt: Halt) -> bool:
    """Whether the client already has the start of the damaged call."""
    return halt.progress.opened is not None and halt.progress.opened.is_streamed


def is_about_answer(halt: Halt) -> bool:
    return halt.doubt is not None and halt.doubt.kind is Kind.ANSWER


def is_confirmed(halt: Halt, last: AttemptPlan) -> bool:
    """Whether the model was asked again and raised the very same doubt, which shows that it meant what it wrote."""
    return (len(halt.progress.calls), halt.doubt) in last.doubts


def was_asked(halt: Halt, last: AttemptPlan) -> bool:
    """Whether the model was already asked to write this part again, for a doubt with the same cause."""
    place, cause = len(halt.progress.calls), halt.doubt and halt.doubt.cause
    return any((calls, doubt.cause) == (place, cause) for calls, doubt in last.doubts)


def decide(halt: Halt, last: AttemptPlan, options: TurnOptions, *, can_resubmit: bool, had_bad_json: bool) -> Decision:
    if not can_resubmit:
        return Decision.GIVE_UP
    # A model that resists steering counts as damaged.
    if halt.fault is Fault.CALL_REQUIRED and not last.has_forced_call:
        return Decision.STEER
    if halt.fault is Fault.BUDGET_REACHED and last.budget_steers < BUDGET_STEERS:
        return Decision.STEER
    if halt.doubt and not (halt.may_have_sent_damage or was_asked(halt, last)):
        return Decision.STEER
    is_same_message = last.start.opened and len(last.start.segments) == len(halt.progress.segments)
    if is_mid_stream(halt) and (halt.may_have_sent_damage or is_same_message):
        return Decision.GIVE_UP
    is_bad_again = had_bad_json and halt.bad_call
    return Decision.GIVE_UP if is_bad_again or last.resumes >= options.resumes else Decision.RESUME


def kept(halt: Halt) -> Progress:
    """The messages that survive the halt. A partly sent message is kept as a whole one, unless it is a call."""
    progress = halt.progress
    segments = list(progress.segments)
    if progress.opened and progress.opened.kind is not Kind.CALL:
        segments.append(progress.opened)
    if halt.fault is Fault.ARGUMENTS_BREAK_SCHEMA:
        del segments[max(index for index, segment in enumerate(segments) if segment.kind is Kind.CALL)]
    progress = Progress(tuple(segments), None, progress.reasoning_tokens)
    return without_answer(progress) if halt.fault is Fault.INVALID_ANSWER else progress


def without_answer(progress: Progress) -> Progress:
    segments = tuple(segment for segment in progress.segments if segment.kind is not Kind.ANSWER)
    return Progress(segments, None, progress.reasoning_tokens)


def first_plan(options: TurnOptions, vocabulary: Vocabulary, *, skips_reasoning: bool) -> AttemptPlan:
    plan = AttemptPlan(
        Submission(), Progress(opened=Segment(Kind.ANSWER, options.prefill) if options.prefill else None)
    )
    if skips_reasoning:
        plan = dataclasses.replace(plan, header=_narrowed(options.tools, 0), notes=((0, Segment(Kind.REASONING, "")),))
    return _with_submission(plan, _prefix(plan, options, vocabulary), options, after_damage=False)


def next_plan(
    halt: Halt, decision: Decision, last: AttemptPlan, options: TurnOptions, vocabulary: Vocabulary
) -> AttemptPlan:
    fault, policy, in_place = halt.fault, _policy_for(halt), _goes_on_in_place(halt)
    tool = options.tools[halt.tool]
    has_grammar = options.has_grammar and bool(halt.tool) and not (in_place or tool.takes_text)
    if has_grammar:  # a grammar applies from the end of the prompt, so the prompt must end in the call's header
        policy = policy._replace(header="same call")
    plan = dataclasses.replace(
        last,
        start=halt.progress if in_place else kept(halt),
        header=render.NEW_MESSAGE if in_place else _header(halt, policy, options.tools, last.budget_steers),
        resumes=last.resumes + (decision is Decision.RESUME),
        budget_steers=last.budget_steers + (fault is Fault.BUDGET_REACHED),
        has_forced_call=last.has_forced_call or fault is Fault.CALL_REQUIRED,
        doubts=last.doubts | {(len(halt.progress.calls), halt.doubt)} if halt.doubt else last.doubts,
    )
    reopened = _reopened(halt, plan)
    if reopened and tuple(prefix := _prefix(reopened, options, vocabulary)) not in plan.submitted:
        return _with_submission(reopened, prefix, options, after_damage=True)
    ignores_budget = fault is Fault.BUDGET_REACHED and (last.budget_steers > 0 or not plan.start.segments)
    needs_note = (policy.noted == "at once" and not in_place) or ignores_budget
    if not needs_note and not _prefix_parts(plan, options.tools):
        plan = dataclasses.replace(plan, header=HEADERS[Kind.REASONING])
    while needs_note or tuple(prefix := _prefix(plan, options, vocabulary)) in plan.submitted:
        note = len(plan.start.segments), _note(halt, policy, options.tools)
        plan, needs_note = dataclasses.replace(plan, notes=(*plan.notes, note)), False
    schema = tool.parameters if has_grammar else None
    return _with_submission(plan, prefix, options, after_damage=not fault.is_steering, schema=schema)


def _goes_on_in_place(halt: Halt) -> bool:
    opened = halt.progress.opened
    return opened is not None and (opened.is_streamed or halt.fault is Fault.TOKEN_LOOP or is_about_answer(halt))


def _reopened(halt: Halt, plan: AttemptPlan) -> AttemptPlan | None:
    """After a loop that follows a whole answer or call, plan to continue that message.

    Otherwise return None. Starting a new message would only invite the same loop again.
    """
    segments = plan.start.segments
    if halt.fault is not Fault.TOKEN_LOOP or plan.start.opened or halt.tool or not segments:
        return None
    is_response = segments[-1].kind is Kind.ANSWER or (segments[-1].kind is Kind.CALL and not halt.had_begun)
    if not is_response or any(index >= len(segments) for index, _ in plan.notes):
        return None
    return dataclasses.replace(plan, start=Progress(segments[:-1], segments[-1], plan.start.reasoning_tokens))


def _header(halt: Halt, policy: ResumePolicy, tools: ToolSet, budget_steers: int) -> Parts:
    if policy.header == "narrowing":
        return _narrowed(tools, budget_steers)
    if policy.header == "answer" or is_about_answer(halt):
        return HEADERS[Kind.ANSWER]
    if policy.header == "same call":
        return render.call_header(tools[halt.tool]) if halt.tool else render.NEW_MESSAGE
    return _any_call(tools) if policy.header == "any call" or tools.required else render.NEW_MESSAGE


def _any_call(tools: ToolSet) -> Parts:
    if tools.named:
        return render.call_header(tools[tools.named])
    return render.ANY_FUNCTION if any(not tool.built_in for tool in tools.tools.values()) else render.NEW_MESSAGE


def _narrowed(tools: ToolSet, steers: int) -> Parts:
    """The header that makes the model stop reasoning, after `steers` earlier tries.

    Later tries fix more of the header, so that the choice between a call and an answer stays open for as long as
    possible.
    """
    if tools.required:
        return _any_call(tools)
    if not tools or steers >= BUDGET_STEERS - 1:
        return HEADERS[Kind.ANSWER]
    return render.ANY_COMMENTARY if steers == BUDGET_STEERS - 2 else render.NEW_MESSAGE


def _note(halt: Halt, policy: ResumePolicy, tools: ToolSet) -> Segment:
    names = ", ".join(tool.recipient for tool in tools.tools.values())
    names = names if len(names) <= MAX_NOTE_DETAIL else "those listed above"
    text = policy.note.format(tools=names, tool=halt.tool, detail=halt.detail[:MAX_NOTE_DETAIL])
    return Segment(Kind.REASONING, text.strip())


def _prefix_parts(plan: AttemptPlan, tools: ToolSet) -> Parts:
    segments = [segment if segment.text else None for segment in plan.start.segments]
    for index, note in reversed(plan.notes):
        segments.insert(index, note)
    ending = render.opened(plan.start.opened, tools) if plan.start.opened else plan.header
    return [*render.closed(filter(None, segments), tools), *ending]


def _prefix(plan: AttemptPlan, options: TurnOptions, vocabulary: Vocabulary) -> list[int]:
    return render.tokens(_prefix_parts(plan, options.tools), vocabulary)


def _with_submission(
    plan: AttemptPlan,
    prefix: list[int],
    options: TurnOptions,
    *,
    after_damage: bool,
    schema: Mapping[str, Any] | None = None,
) -> AttemptPlan:
    is_mid_answer = plan.start.opened is not None and plan.start.opened.kind is Kind.ANSWER
    submission = Submission(
        prefix=prefix,
        max_tokens=None if options.max_tokens is None else options.max_tokens - plan.start.tokens,
        answer="begun" if is_mid_answer else "next" if plan.header == HEADERS[Kind.ANSWER] else "ahead",
        after_damage=after_damage,
        arguments_schema=schema,
    )
    return dataclasses.replace(plan, submission=submission, submitted=plan.submitted | {tuple(prefix)})
