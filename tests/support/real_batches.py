"""Mixed batches through TensorRT-LLM's own batch preparation and acceptance. It runs in a process of its own."""

import random
from types import SimpleNamespace
from unittest import mock

import torch
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest
from tensorrt_llm._torch.pyexecutor.model_engine import PyTorchModelEngine
from tensorrt_llm._torch.pyexecutor.scheduler import ScheduledRequests
from tensorrt_llm._torch.speculative import interface, utils
from tensorrt_llm.bindings import SamplingConfig
from tensorrt_llm.inputs import get_cache_salt_id as stock
from tensorrt_llm.llmapi import llm

from trtllm_harmony_fix.hooks.in_server import cache_salt
from trtllm_harmony_fix.hooks.in_worker import per_request
from trtllm_harmony_fix.hooks.patcher import Patcher
from trtllm_harmony_fix.trtllm import draftless

DRAFTS, VOCABULARY = 3, 50


def request_of(number, kind, is_draftless):
    salt = draftless.salt_for([None, "tenant"][number % 2], is_draftless=is_draftless)
    request = LlmRequest(
        request_id=number,
        max_new_tokens=9,
        input_tokens=[1] * 8,
        seq_slot=number,
        sampling_config=SamplingConfig(),
        cache_salt_id=salt and llm.get_cache_salt_id(salt),
    )
    request.context_chunk_size = 4 if kind == "chunk" else 8
    request.is_dummy_request, request.is_draftless = kind == "dummy", is_draftless
    request.py_draft_tokens = [] if kind in ("chunk", "context") else [10 + number] * DRAFTS
    return request


def prepared(batch, metadata):
    """PyTorchModelEngine's own method, with the engine's buffers and nothing else of it."""

    engine = mock.MagicMock(max_num_tokens=256, runtime_draft_len=DRAFTS, original_max_draft_len=DRAFTS)
    engine.configure_mock(use_mrope=False, use_beam_search=False, is_draft_model=False, enable_attention_dp=False)
    engine.configure_mock(guided_decoder=None, iter_states={}, attn_backend=object)
    engine._can_use_incremental_update.return_value = engine.mapping.has_cp_helix.return_value = False
    engine._get_padding_params.return_value = 0, False, None
    engine.spec_config.spec_dec_mode = metadata.spec_dec_mode
    for name in ("input_ids", "position_ids", "draft_tokens", "gather_ids", "num_accepted_draft_tokens"):
        setattr(engine, f"{name}_cuda", torch.zeros(256, dtype=torch.int))
    PyTorchModelEngine._prepare_tp_inputs(
        engine, batch, mock.MagicMock(), mock.MagicMock(), metadata, resource_manager=mock.MagicMock()
    )
    return metadata


def check_mixed_batches(mode):
    config = mock.Mock(spec_dec_mode=interface.SpeculativeDecodingMode[mode], eagle3_layers_to_capture=None)
    config.configure_mock(max_draft_len=DRAFTS, max_total_draft_tokens=DRAFTS, num_nextn_predict_layers=DRAFTS)
    config.configure_mock(allow_advanced_sampling=False, use_relaxed_acceptance_for_thinking=False)
    model = SimpleNamespace(num_hidden_layers=1, hidden_size=1, torch_dtype=torch.float32)
    eager, worker = utils.get_spec_metadata(config, model, 16, 256), utils.get_spec_worker(config, None, None)
    chance, reordered = random.Random(1), 0
    for _ in range(40):
        batch, numbers = ScheduledRequests(), iter(chance.sample(range(16), 16))
        for kind in chance.choices(["context", "chunk", "generation", "generation", "dummy"], k=chance.randint(1, 9)):
            request = request_of(next(numbers), kind, kind != "dummy" and chance.random() < 0.5)
            (batch.generation_requests if request.py_draft_tokens else batch.context_requests).append(request)
        if not (contexts := len(batch.context_requests)):  # a graph's padding is one request, many times over
            batch.generation_requests += [request_of(next(numbers), "dummy", False)] * 2
        metadata = prepared(batch, eager if contexts else eager.create_cuda_graph_metadata(batch.batch_size))
        by_id = {request.py_request_id: request for request in batch.all_requests()}
        rows = [by_id[number] for number in metadata.request_ids]
        reordered += rows != batch.all_requests()
        right = [chance.randint(0, len(row.py_draft_tokens)) for row in rows]
        targets = [
            [10 + row.py_request_id] * count + [49] * (1 + len(row.py_draft_tokens) - count)
            for row, count in zip(rows, right, strict=True)
        ]
        logits = torch.eye(VOCABULARY)[[token for target in targets for token in target]]
        attention = SimpleNamespace(num_seqs=len(rows), num_contexts=contexts)
        arguments = (logits, attention, metadata) if "EAGLE3" in mode else (None, logits, metadata, attention)
        tokens, counts = worker.sample_and_accept_draft_tokens(*arguments)
        expected = [1 if row.is_draftless else 1 + count for row, count in zip(rows, right, strict=True)]
        assert counts.tolist() == expected
        # What the overlap scheduler feeds to the next step.
        drafts = torch.zeros(len(rows), DRAFTS, dtype=torch.int)
        following = worker._prepare_next_new_tokens(tokens, drafts, metadata.batch_indices_cuda, len(rows), counts)
        assert following[:, 0].tolist() == [target[count - 1] for target, count in zip(targets, expected, strict=True)]
    assert reordered and per_request.masks[0].to_json() == {"stopped_by": None, "has_filled": True, "has_clamped": True}


def check_a_hash_that_looks_like_the_tag():
    def is_draftless(number):
        return reader(SimpleNamespace(cache_salt_id=number))

    reader = draftless.recogniser()
    unlucky = next(salt for salt in map(str, range(10**7)) if is_draftless(stock(salt)))
    assert not is_draftless(llm.get_cache_salt_id(unlucky))
    assert llm.get_cache_salt_id("tenant") == stock("tenant")


def main():
    patcher = Patcher()
    per_request.install(patcher)
    cache_salt.install(patcher)
    for mode in ("EAGLE3_ONE_MODEL", "MTP", "MTP_EAGLE_ONE_MODEL"):
        check_mixed_batches(mode)
        print("checked", mode)
    check_a_hash_that_looks_like_the_tag()
    patcher.undo()
    assert not per_request.masks and llm.get_cache_salt_id is stock
