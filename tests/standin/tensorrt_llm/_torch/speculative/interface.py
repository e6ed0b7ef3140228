"""Acceptance of drafts, on a tensor of our own: CI's quick tests have no torch."""

import os
from types import SimpleNamespace

from tensorrt_llm import IS_LATE


class Tensor:
    """One dimension. A slice shares its memory."""

    def __init__(self, values):
        self.values = memoryview(values)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        return Tensor(self.values[rows])

    def new_zeros(self, size, dtype):
        return Tensor(bytearray(size))

    def fill_(self, value):
        self.values[:] = bytes([value]) * len(self)

    def zero_(self):
        self.fill_(0)

    def masked_fill_(self, mask, value):
        self.values[:] = bytes(value if hit else old for old, hit in zip(self.values, mask.values, strict=True))


class SpecMetadata:
    def __init__(self, request_ids):
        self.request_ids, self.draft_tokens = request_ids, Tensor(bytearray())

    def populate_sampling_params_for_one_model(self, requests):
        pass


class SpecWorkerBase:
    def _apply_force_accepted_tokens(self, num_accepted_tokens, num_contexts):
        return num_accepted_tokens

    if IS_LATE:

        def _apply_force_accepted_tokens(self, num_accepted_tokens, num_contexts, runtime_draft_len=0):
            return num_accepted_tokens


def step_size(right_drafts, salt=None):
    """The tokens that one request keeps of a step. STANDIN_ACCEPTANCE names a way in which a release could differ."""
    change = os.environ.get("STANDIN_ACCEPTANCE")
    held = "other_name" if change == "no-salt" else "cache_salt" if IS_LATE else "cache_salt_id"
    SpecMetadata([7]).populate_sampling_params_for_one_model([SimpleNamespace(py_request_id=7, **{held: salt})])
    counts = Tensor(bytearray([1 + min(right_drafts, 254)]))
    return (counts if change == "elsewhere" else SpecWorkerBase()._apply_force_accepted_tokens(counts, 0)).values[0]
