"""The C++ base of the engine's LlmRequest, at beam width 1."""

import copy
import pickle

from cpu_rig import journal
from cpu_rig.play import Play
from cpu_rig.records import FinishReason, LlmRequestType, Record, steady_clock_now
from cpu_rig.records import LlmRequestState as State

_BLOCK_COUNTS = ("num_total_allocated_blocks", "num_new_allocated_blocks", "num_reused_blocks", "num_missed_blocks")


def _is_in(*states):
    return property(lambda self: self.state in states)


def _has_ended_by(reason):
    return property(lambda self: self.finish_reason is reason)


class LlmRequest:
    is_child = is_dummy_request = False
    multimodal_hashes = lora_task_id = embedding_bias = guided_decoding_params = cache_salt_id = end_id = None
    client_id = context_phase_params = seq_slot = None
    llm_request_type = LlmRequestType.LLMREQUEST_TYPE_CONTEXT_AND_GENERATION
    play = None  # the script of a client's request; the engine's own dummy requests have none

    is_context_init_state = _is_in(State.CONTEXT_INIT)
    is_generation_in_progress_state = _is_in(
        State.GENERATION_IN_PROGRESS, State.GENERATION_TO_COMPLETE, State.DISAGG_GENERATION_TRANS_COMPLETE
    )
    is_generation_to_complete_state = _is_in(State.GENERATION_TO_COMPLETE)
    is_generation_complete_state = _is_in(State.GENERATION_COMPLETE)
    is_context_finished = _is_in(State.GENERATION_IN_PROGRESS, State.GENERATION_TO_COMPLETE)
    is_finished = _is_in(
        State.GENERATION_COMPLETE, State.DISAGG_CONTEXT_TRANS_IN_PROGRESS, State.DISAGG_CONTEXT_COMPLETE
    )
    is_finished_due_to_length = _has_ended_by(FinishReason.LENGTH)
    is_finished_due_to_cancellation = _has_ended_by(FinishReason.CANCELLED)
    is_disagg_context_transmission_state = _is_in(State.DISAGG_CONTEXT_TRANS_IN_PROGRESS)
    is_disagg_context_complete_state = _is_in(State.DISAGG_CONTEXT_COMPLETE)
    is_disagg_generation_init_state = _is_in(State.DISAGG_GENERATION_INIT)
    is_disagg_generation_transmission_in_progress = _is_in(State.DISAGG_GENERATION_TRANS_IN_PROGRESS)
    is_disagg_generation_transmission_complete = _is_in(State.DISAGG_GENERATION_TRANS_COMPLETE)
    is_context_only_request = property(lambda self: self.llm_request_type.name.endswith("CONTEXT_ONLY"))

    state_value = property(lambda self: self.state.value)
    max_beam_num_tokens = property(lambda self: len(self.tokens))
    max_num_generated_tokens = property(lambda self: len(self.tokens) - self.prompt_len)
    num_draft_tokens = property(lambda self: len(self._drafts))
    context_remaining_length = property(lambda self: self.prompt_len - self.context_current_position)
    is_first_context_chunk = property(lambda self: self.context_current_position == self.prepopulated_prompt_len)
    is_last_context_chunk = property(lambda self: self.context_chunk_size == self.context_remaining_length)
    has_sent_all = property(lambda self: all(self._choices_ended))

    def __init__(self, given=None, *, input_tokens=(), is_streaming=False, draft_tokens=None, **more):
        if given:
            vars(self).update(vars(given))
            return
        vars(self).update(more)
        self.streaming, self.tokens, self._drafts = is_streaming, list(input_tokens), list(draft_tokens or ())
        self.prompt_len = self.orig_prompt_len = self._chunk = self._sent = len(input_tokens)
        self.context_current_position = self.prepopulated_prompt_len = self.decoding_iter = 0
        is_handed_over = self.llm_request_type is LlmRequestType.LLMREQUEST_TYPE_GENERATION_ONLY
        self.state = State.DISAGG_GENERATION_INIT if is_handed_over else State.CONTEXT_INIT
        self.finish_reason, self._choice, self._choices_ended = FinishReason.NOT_FINISHED, 0, [False]
        now = steady_clock_now()
        self._times = Record(arrival_time=now, first_scheduled_time=now, kv_cache_size=0)
        self._times.kv_cache_transfer_start = self._times.kv_cache_transfer_end = now * 0
        if self.client_id is not None:
            has_temperature = self.sampling_config.temperature is not None
            self.play = Play(self.tokens, only_reads=self.max_new_tokens == 1 and not has_temperature)

    @property
    def draft_tokens(self):
        return list(self._drafts) or None

    @draft_tokens.setter
    def draft_tokens(self, tokens):
        if tokens is not None:
            self._drafts = list(tokens)

    @property
    def context_chunk_size(self):
        assert self.is_context_init_state, "getContextChunkSize is only possible during the context phase"
        is_slowed = self.play and self.play.prefill_steps_left
        return min(self._chunk, 1) if is_slowed else self._chunk

    @context_chunk_size.setter
    def context_chunk_size(self, size):
        assert self.is_context_init_state and size >= 0
        self._chunk = min(size, self.context_remaining_length)

    def move_to_next_context_chunk(self):
        size = self.context_chunk_size
        self.context_current_position += size
        self._chunk -= size  # nothing is left of it, unless the script's `prefill_steps` has cut it short
        if self.play and self.play.prefill_steps_left:
            self.play.prefill_steps_left -= 1

    def set_prepopulated_prompt_len(self, length, tokens_per_block):
        self.prepopulated_prompt_len = length
        if length:
            size = self._chunk
            if length + size < self.prompt_len:
                size = (length + size) // tokens_per_block * tokens_per_block - length
            self.context_current_position = length
            self._chunk = min(size, self.context_remaining_length)

    def create_child_request(self, request_id):
        child = LlmRequest(self)
        child.request_id, child.parent_request_id, child.is_child = request_id, self.request_id, True
        child.tokens, child.play, child._choice = list(self.tokens), copy.copy(self.play), len(self._choices_ended)
        child.sampling_config = copy.copy(self.sampling_config)
        child.sampling_config.random_seed = [-request_id]
        self._choices_ended.append(False)
        return child

    def check_token_id_range(self, size):
        """The engine's last check of a new request, so a script's refusal is raised here."""
        if self.play and "refuse" in self.play.script:
            raise ValueError(self.play.script["refuse"])
        return min(self.tokens) >= 0 and max(self.tokens) < size

    def has_draft_tokens(self):
        return bool(self._drafts)

    def will_complete_next_iteration(self):
        return self.max_num_generated_tokens + 1 >= self.max_new_tokens

    def add_new_token(self, token, beam):
        self.tokens.append(token)

    def get_tokens(self, beam=None):
        return [list(self.tokens)] if beam is None else list(self.tokens)

    get_unique_tokens = get_tokens

    def get_token(self, beam, pos):
        return self.tokens[pos]

    def get_last_tokens(self, beam):
        return self.tokens[-1]

    def get_num_tokens(self, beam):
        return len(self.tokens)

    def get_beam_width_by_iter(self, for_next_iteration=False):
        return 1

    def set_finished_reason(self, reason, beam):
        self.finish_reason = reason

    def finish_by_reason(self, reason):
        if self.finish_reason is FinishReason.NOT_FINISHED:
            self.finish_reason = reason
        self.state = State.GENERATION_COMPLETE

    def set_first_scheduled_time(self):
        self._times.first_scheduled_time = steady_clock_now()

    def update_perf_metrics(self, step):
        self._times.last_token_time = steady_clock_now()
        self._times.first_token_time = self._times.first_token_time or self._times.last_token_time

    def create_serialized_result(self, use_fast_logits, rank):
        has_news = self.streaming and self.is_generation_in_progress_state and len(self.tokens) > self._sent
        if not (self.is_finished or has_news):
            return b"", False
        new, self._sent = self.tokens[self._sent :], len(self.tokens)
        self._choices_ended[self._choice] = self.is_finished
        result = Record(
            is_final=all(self._choices_ended),
            output_token_ids=[new],
            finish_reasons=[self.finish_reason],
            sequence_index=self._choice,
            decoding_iter=self.decoding_iter,
            context_phase_params=self.context_phase_params if self.is_context_only_request else None,
            request_perf_metrics=self._perf_metrics() if self.return_perf_metrics else None,
        )
        if result.is_final:
            self.note_end(self.finish_reason.name)  # before the client can have its reply
        return pickle.dumps(result), result.is_final

    def note_end(self, finish: str) -> None:
        if self.play:
            guide = self.guided_decoding_params
            journal.end(
                self.client_id,
                finish,
                script=self.play.script.get("name"),
                prefix=self.play.prefix,
                allowed_tokens=self.max_new_tokens,
                generated=self.max_num_generated_tokens,
                steps=self.py_decoding_iter,
                cached_tokens=self.prepopulated_prompt_len,
                spoilt_tokens=self.play.spoilt_tokens,
                applied=[*self.sampling_config.values_read(), *["grammar"] * bool(guide and guide.was_read)],
            )

    def _perf_metrics(self):
        never = self._times.arrival_time * 0
        return Record(
            first_iter=0,
            last_iter=self.decoding_iter,
            timing_metrics=Record(**{"first_token_time": never, "last_token_time": never} | vars(self._times)),
            kv_cache_metrics=Record(**dict.fromkeys(_BLOCK_COUNTS, 0)),
            speculative_decoding=Record(total_draft_tokens=0),
        )
