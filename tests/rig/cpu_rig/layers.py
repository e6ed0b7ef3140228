"""The model's layers and its draft head. A hidden state is simply the id of the token that comes next."""

import functools
import itertools
from types import SimpleNamespace

import torch
from tensorrt_llm._torch.attention_backend.interface import AttentionBackend, AttentionMetadata
from tensorrt_llm._torch.model_config import ModelConfig
from tensorrt_llm._torch.models.modeling_speculative import SpecDecOneEngineForCausalLM
from tensorrt_llm._torch.pyexecutor import model_engine
from tensorrt_llm._torch.pyexecutor.config_utils import load_pretrained_config
from tensorrt_llm._torch.pyexecutor.model_loader import ModelLoader
from tensorrt_llm._torch.speculative import get_spec_worker
from tensorrt_llm._utils import mpi_barrier
from tensorrt_llm.executor.base_worker import BaseWorker

from cpu_rig import model, weights
from cpu_rig.cuda import Device
from cpu_rig.play import RETURN, Play

_CALL = 200012
# Where a grammar forbids the scripted token, the model takes the first of these that is allowed.
_SECOND_CHOICES = [RETURN, _CALL, *(model.encode(text)[0] for text in '"}],:1')]


class _Metadata(AttentionMetadata):
    host_request_types = torch.zeros(4096)


class _Attention(AttentionBackend):
    Metadata = _Metadata


def _rows(metadata, input_ids, position_ids):
    """Each request of the batch: its sequence in the cache, its input tokens, and their positions."""
    tokens, positions, start = input_ids.tolist(), position_ids.flatten().tolist(), 0
    for request_id, length in zip(metadata.request_ids, metadata.seq_lens.tolist(), strict=True):
        end = start + length
        yield metadata.kv_cache_manager.impl.sequences[request_id], tokens[start:end], positions[start:end]
        start = end


class _Layers:
    def __init__(self, ranks):
        self._ranks = ranks

    def __call__(self, *, input_ids, position_ids, attn_metadata, **_):
        if self._ranks > 1:
            mpi_barrier()  # as an all-reduce would; or one rank runs on alone
        rows = list(_rows(attn_metadata, input_ids, position_ids))
        played = [row for row in rows if row[0].request.play]
        # Attention writes the whole batch's keys before it reads any, so requests can share a new prefix.
        for sequence, tokens, positions in played:
            sequence.write(tokens, positions)
        Device.work_for(max((_take_step(sequence, positions) for sequence, _, positions in played), default=0))
        return torch.tensor([token for sequence, _, positions in rows for token in _ahead(sequence, positions, 1)])


def _take_step(sequence, positions) -> float:
    """Returns the seconds that the step takes."""
    request = sequence.request
    play, length = request.play, request.prompt_len
    if positions[-1] >= length - 1:
        if not play.steps:
            play.compare_cache(sequence.read(length), request.tokens[:length])
        play.steps += 1
        if play.steps == play.script.get("dies"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if positions[0] >= length or play.prefill_steps_left:
        return play.step_seconds
    return len(positions) * play.script.get("prefill_seconds", 0)


def _ahead(sequence, positions, distance):
    play = sequence.request.play
    return [play.token_at(position + distance) for position in positions] if play else [0] * len(positions)


class _LogitsProcessor:
    def __call__(self, hidden, lm_head, metadata, every_row=False):
        hidden = hidden if every_row else hidden[metadata.seq_lens.cumsum(0) - 1]
        logits = torch.zeros(len(hidden), model.VOCABULARY_SIZE)
        logits[:, _SECOND_CHOICES] = 200 - 20 * torch.arange(len(_SECOND_CHOICES), dtype=torch.float32)
        return logits.scatter_(1, hidden.view(-1, 1), 300.0)

    forward = __call__


class _DraftHead:
    """Eagle3 calls `model`, and MTP calls the head itself, as its one layer."""

    lm_head = embed_tokens = None
    logits_processor = shared_head = _LogitsProcessor()

    def __init__(self, length):
        self._draft_numbers = itertools.cycle(range(length))
        self.mtp_layers = [self]

    def __call__(self, **inputs):
        return self.model(**inputs)[0]

    def apply_eagle3_fc(self, hidden):
        return hidden

    def model(self, *, input_ids, position_ids, attn_metadata, **_):
        number, drafts = next(self._draft_numbers), []
        for sequence, _, positions in _rows(attn_metadata, input_ids, position_ids):
            play = sequence.request.play
            is_wrong = bool(play) and number >= play.right_drafts()
            drafts += [(token + is_wrong) % model.VOCABULARY_SIZE for token in _ahead(sequence, positions, 2)]
        return (torch.tensor(drafts),) * 2


def _load(self, checkpoint_dir, checkpoint_loader):
    speculation = self.spec_config
    weights.read(checkpoint_dir, getattr(speculation, "speculative_model", None))
    config = load_pretrained_config(str(checkpoint_dir))
    config.torch_dtype, config.num_nextn_predict_layers = torch.bfloat16, 1
    loaded = object.__new__(SpecDecOneEngineForCausalLM)
    torch.nn.Module.__init__(loaded)
    loaded.model_config = ModelConfig(pretrained_config=config, mapping=self.mapping, spec_config=speculation)
    loaded.model, loaded.logits_processor = _Layers(self.mapping.tp_size), _LogitsProcessor()
    loaded.layer_idx, loaded.draft_model = -1, None
    loaded.lm_head = SimpleNamespace(num_embeddings=model.VOCABULARY_SIZE, vocab_size_padded=model.VOCABULARY_SIZE)
    if speculation and speculation.spec_dec_mode.use_one_engine():
        loaded.draft_model = _DraftHead(speculation.max_draft_len)
        loaded.spec_worker = get_spec_worker(speculation, loaded.model_config, self.mapping)
    Play.begin(speculation.max_draft_len if speculation else 0)
    return loaded, None


def install() -> None:
    set_up_engine = BaseWorker.setup_engine

    @functools.wraps(set_up_engine)
    def set_up_without_adapters(worker):
        """Scripted layers have no weights for LoRA to adapt. A request's adapter still reaches the journal."""
        worker._lora_config, worker.llm_args = None, worker.llm_args.model_copy(update={"lora_config": None})
        set_up_engine(worker)

    ModelLoader.load, BaseWorker.setup_engine = _load, set_up_without_adapters
    model_engine.get_attention_backend = lambda *args, **kwargs: _Attention
