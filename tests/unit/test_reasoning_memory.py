import gc
import tracemalloc

import pytest

from trtllm_harmony_fix.api.call_ids import CallIds
from trtllm_harmony_fix.harmony.events import Kind, Text
from trtllm_harmony_fix.harmony.history import Entry, Role
from trtllm_harmony_fix.harmony.tools import Call
from trtllm_harmony_fix.serving.reasoning_memory import ReasoningMemory

ROME, OSLO = Call("get_weather", '{"city":"Rome","days":1}'), Call("get_weather", '{"city":"Oslo"}')
USER = Entry(Role.USER, "Weather?")


def thinks(text):
    return Text(Kind.REASONING, text)


def played(memory, *events, owner="", prefix="call_"):
    """The entries of its calls, as a client would send them back."""
    ids = CallIds(prefix)
    calls = [Entry(Role.CALL, e.arguments, ids.new(), e.name) for e in events if isinstance(e, Call)]
    memory.remember(owner, events, ids.codes[0])
    return calls


def texts(memory, *entries, owner=""):
    return [entry.text for entry in memory.recall(owner, entries).entries]


@pytest.fixture
def memory():
    return ReasoningMemory()


@pytest.mark.parametrize("prefix", ["call_", "toolu_"])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda given: given,
        lambda given: given.replace("_", ""),
        lambda given: given.replace("_", "")[:9],
        lambda given: given[:29],
        lambda given: given[:12],
        lambda given: f"{given}|fc_0123456789abcdef",
        lambda given: f"{given}|fc_0123456789abcdef".replace("_", "").replace("|", "")[:40],
        lambda given: f"toolu_{given}",
        lambda given: f"fc_{given.partition('_')[2]}",
    ],
)
def test_an_id_is_known_after_a_client_has_rewritten_it(memory, prefix, rewrite):
    (call,) = played(memory, thinks("Plan."), ROME, prefix=prefix)
    assert texts(memory, call._replace(call_id=rewrite(call.call_id))) == ["Plan.", ROME.arguments]


def test_nothing_is_guessed(memory):
    (call,) = played(memory, thinks("Plan."), ROME)
    for other_id in ["", "call_0", "call_", call.call_id[:8], call.call_id[:-1] + "xy"[call.call_id[-1] == "x"]]:
        assert texts(memory, call._replace(call_id=other_id)) == [ROME.arguments]
    assert texts(memory, call._replace(call_id=call.call_id[:12], text=OSLO.arguments)) == [OSLO.arguments]
    memory.remember("", [thinks("Other."), ROME], [call.call_id[5:12] + "0" * 17])
    assert texts(memory, call._replace(call_id=call.call_id[:12])) == [ROME.arguments]
    assert texts(memory, call) == ["Plan.", ROME.arguments]


def test_it_belongs_to_its_owner(memory):
    (call,) = played(memory, thinks("Plan."), ROME, owner="key-1")
    assert [texts(memory, call, owner=owner)[0] for owner in ("key-1", "key-2", "")] == ["Plan.", *[ROME.arguments] * 2]


@pytest.mark.parametrize("sent", [Entry(Role.REASONING, "Mine."), Entry(Role.ASSISTANT, "<think>Plan.</think>")])
def test_what_the_client_sends_wins_for_the_whole_turn(memory, sent):
    rome, oslo = played(memory, thinks("Plan."), ROME, thinks("More."), OSLO)
    assert texts(memory, sent, rome, oslo) == [sent.text, ROME.arguments, OSLO.arguments]


def test_each_message_returns_once_and_in_its_place(memory):
    between = Text(Kind.REASONING, "\n", is_separator=True)
    events = [thinks("Pl"), thinks("an."), Text(Kind.PREAMBLE, "Looking."), between, thinks("So."), ROME]
    rome, oslo = played(memory, *events, between, thinks("More."), OSLO)
    whole = ["Plan.", "Looking.", "So.", ROME.arguments, "More.", OSLO.arguments]
    assert texts(memory, Entry(Role.ASSISTANT, "Looking."), rome, oslo, rome) == [*whole, ROME.arguments]
    assert texts(memory, Entry(Role.ASSISTANT, "Edited."), rome) == ["Plan.", "So.", "Edited.", ROME.arguments]
    assert texts(memory, oslo, rome) == ["Plan.", "So.", "More.", OSLO.arguments, ROME.arguments]


@pytest.mark.parametrize(
    ("sent", "is_same"),
    [('{"days": 1, "city": "R\\u006fme"}', True), ('{"city":"Rome","days":true}', False), ("[" * 5000, False)],
    ids=["spaced", "changed", "not JSON"],
)
def test_equal_arguments_return_as_the_model_wrote_them(memory, sent, is_same):
    (call,) = played(memory, thinks("Plan."), ROME)
    assert texts(memory, call._replace(text=sent)) == ["Plan.", ROME.arguments if is_same else sent]


def test_only_reasoning_since_the_last_answer_counts_and_the_oldest_goes_first(memory):
    old, *calls = [played(memory, thinks(f"Plan {n}."), ROME)[0] for n in range(7)]
    recalled = memory.recall("", [USER, old, Entry(Role.ASSISTANT, "Done."), USER, *calls])
    for lost in range(7):
        less = recalled.without_oldest(lost)
        assert [less.entries[i].text for (i,) in less.restored] == [f"Plan {n}." for n in range(1 + lost, 7)]


@pytest.mark.parametrize("reasoning", ["Short.", "计划" * 500], ids=["short", "long"])
def test_the_least_recently_used_goes_and_the_bound_is_true(reasoning):
    tracemalloc.start()
    memory = ReasoningMemory(200_000)
    (used,), (unused,) = (played(memory, thinks("Plan."), ROME) for _ in range(2))
    for number in range(1000):
        played(memory, thinks(f"{number} {reasoning}"), Call("get_weather", f'{{"n":{number}}}'))
        assert len(texts(memory, used)) == 2
    gc.collect()  # which empties the interpreter's free lists
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(texts(memory, unused)) == 1 and 100_000 < held < 240_000


def test_a_busy_key_never_pushes_out_a_quiet_ones_reasoning():
    memory = ReasoningMemory(50_000)
    (quiet,) = played(memory, thinks("Plan."), ROME, owner="quiet")
    for _ in range(500):
        played(memory, thinks("More."), OSLO, owner="busy")
    assert texts(memory, quiet, owner="quiet")[0] == "Plan." and memory.size <= 50_000
