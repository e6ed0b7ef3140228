"""The audit, on real torch tensors, round samplers that are sound and samplers that are not."""

import itertools
from types import SimpleNamespace

import pytest

from cpu_rig.bindings import LlmRequest, LlmRequestState
from support.needs import needs
from trtllm_harmony_fix.hooks.in_worker import sampler_audit as audit
from trtllm_harmony_fix.hooks.patcher import Patcher

pytestmark = needs(modules=["torch"])
END_ID, STOP_WORD = 900, 901
COMPLETE = LlmRequestState.GENERATION_COMPLETE


class Request(LlmRequest):
    slots = itertools.cycle([5, 0, 7, 2, 3, 6, 1, 4])
    context_remaining_length = 0

    def __init__(self, accepted, *, prefill=False, **more):
        super().__init__(request_id=1, max_new_tokens=99, input_tokens=[1] * 50)
        self.accepted, self.prefill, self.py_decoding_iter = accepted, prefill, 0 if prefill else 3
        self.py_seq_slot, self.py_request_id, self.py_end_id, self.is_dummy = next(self.slots), 1, END_ID, False
        vars(self).update(more)

    def get_tokens(self, beam):
        raise AssertionError("this copies the whole context")


def mixed_batch():
    return [
        Request([11], prefill=True),
        Request([12], prefill=True, context_remaining_length=40),
        Request([21, 22, 23, 24, 25, 26]),
        Request([31]),
        Request([41, END_ID, 43]),
        Request([51, STOP_WORD, 53, 54]),
        Request([61, 62], state=COMPLETE),  # the overlap scheduler ran one step too many
        Request([71, 72], is_dummy=True),
    ]


def state_of(batch, era):
    import torch

    tokens, lengths = torch.full((6, 8, 1), 777, dtype=torch.int), torch.zeros(8, dtype=torch.int)
    for request in batch:
        tokens[: len(request.accepted), request.py_seq_slot, 0] = torch.tensor(request.accepted)
        lengths[request.py_seq_slot] = len(request.accepted)
    scheduled = SimpleNamespace(
        context_requests=[r for r in batch if r.prefill], generation_requests=[r for r in batch if not r.prefill]
    )
    holds = {"scheduled_requests": scheduled} if era == "rc3" else {"requests": batch}
    return SimpleNamespace(batch=batch, host=SimpleNamespace(new_tokens=tokens, new_tokens_lens=lengths), **holds)


@pytest.fixture
def audited(monkeypatch):
    def audited(tamper=list, stops=(END_ID, STOP_WORD)):
        class Sampler:
            def update_requests(self, state, resource_manager=None):
                for request in state.batch:
                    if request.state is not COMPLETE and not request.context_remaining_length:
                        for token in tamper(request.accepted) if 21 in request.accepted else request.accepted:
                            request.add_new_token(token, 0)
                            if token in stops:
                                request.state = COMPLETE
                                break
                return resource_manager

        monkeypatch.setattr(audit, "AUDIT", audit.Audit())
        monkeypatch.setattr(audit, "find", lambda name: Sampler)
        audit.install(Patcher())
        return Sampler()

    return audited


@pytest.mark.parametrize("era", ["rc3", "rc13"])
def test_a_sound_sampler_passes_and_its_acceptance_is_counted(audited, era):
    assert audited().update_requests(state_of(mixed_batch(), era), "kept") == "kept"
    assert audit.AUDIT.to_json() == {
        "stopped_by": None,
        "mismatches": 0,
        "steps": 4,
        "accepted_tokens": 14,
        "accepted_tokens_per_step": 3.5,
        "steps_by_accepted_tokens": {"1": 1, "3": 1, "4": 1, "6": 1},
    }


@pytest.mark.parametrize("era", ["rc3", "rc13"])
@pytest.mark.parametrize(
    "tamper",
    [lambda t: t[:-1], lambda t: t[1:], lambda t: [], lambda t: [t[0], *t], lambda t: t[::-1], lambda t: [*t, 777]],
    ids=["drops-last", "drops-first", "drops-all", "repeats", "reorders", "reads-too-far"],
)
def test_a_faulty_sampler_is_counted_and_left_alone(audited, caplog, era, tamper):
    audited(tamper).update_requests(state_of(batch := mixed_batch(), era))
    assert audit.AUDIT.mismatches == caplog.text.count("sampler_mismatch") == 1
    assert batch[2].tokens[50:] == tamper(batch[2].accepted)


def test_tokens_past_the_end_id_are_a_mismatch(audited):
    audited(stops=[STOP_WORD]).update_requests(state_of(mixed_batch(), "rc3"))
    assert audit.AUDIT.mismatches == 1


def test_its_first_internal_error_turns_it_off_and_harms_no_request(audited, caplog):
    sampler = audited()
    for _ in range(2):
        state = state_of(batch := mixed_batch(), "rc3")
        del state.host
        sampler.update_requests(state)
        assert batch[3].tokens[50:] == [31]
    assert caplog.text.count("turned itself off") == 1 and "AttributeError" in audit.AUDIT.stopped_by
