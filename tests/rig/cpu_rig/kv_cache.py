"""The C++ KV cache manager, with one attention window, and the transceiver that hands a cache to another server.

A block holds the ids of the tokens that were computed into it, so a read of one that never was shows.
"""

import collections
import dataclasses
import itertools
import operator
from types import SimpleNamespace

from cpu_rig.records import ContextPhaseParams, LlmRequestState, Record
from cpu_rig.request import LlmRequest

_NOT_COMPUTED = -1


@dataclasses.dataclass
class Sequence:
    request: LlmRequest
    length: int
    block_size: int
    blocks: list[list[int]]
    stored_blocks: int  # how many of its first blocks are on offer for reuse

    def resize(self, length: int) -> None:
        self.length = length
        while len(self.blocks) * self.block_size < length:
            self.blocks.append([_NOT_COMPUTED] * self.block_size)

    def write(self, tokens, positions) -> None:
        for token, position in zip(tokens, positions, strict=True):
            self.blocks[position // self.block_size][position % self.block_size] = token

    def read(self, length: int) -> list[int]:
        return list(itertools.islice(itertools.chain(*self.blocks), length))


class KVCacheManager:
    cross_kv = is_variable_window = False
    num_pools = 1

    def __init__(self, *, tokens_per_block, blocks_per_window, enable_block_reuse, max_sequence_length, **_):
        ((self._window, (self.max_num_blocks, _)),) = blocks_per_window.items()
        self.tokens_per_block, self.enable_block_reuse = tokens_per_block, enable_block_reuse
        self.max_blocks_per_seq = self._blocks_for(max_sequence_length)
        self.sequences: dict[int, Sequence] = {}
        self._stored = collections.defaultdict(dict)  # by the hash of all that precedes a block, then by its tokens
        self._by_age = collections.OrderedDict()  # the same two keys, least recently used first

    def _do_nothing(self, *_):
        pass

    allocate_pools = release_pools = refresh_blocks = sync_transfer_manager_with_buffer_manager = _do_nothing
    get_block_pool_pointers = get_layer_to_pool_mapping = unpin_blocks_by_id = _do_nothing

    def get_block_scale_pool_pointers(self):
        return SimpleNamespace(numel=lambda: 0)

    def add_sequence(self, request_id, length, beam_width, request):
        blocks, reused = self._reusable(request) if self._reuses_for(request) else ([], 0)
        sequence = Sequence(request, length, self.tokens_per_block, blocks, reused // self.tokens_per_block)
        self.sequences[request_id] = sequence
        sequence.resize(length)
        request.set_prepopulated_prompt_len(reused, self.tokens_per_block)
        self._evict()

    def add_token(self, request_id):
        self.sequences[request_id].resize(self.sequences[request_id].length + 1)

    def rewind_kv_cache(self, request_id, count):
        if request_id in self.sequences:
            self.sequences[request_id].length -= count

    def store_context_blocks(self, request):
        """As in 1.3.0rc3, the whole prompt is on offer from its first chunk on, computed or not."""
        self._store(request.request_id, whole_blocks_only=True)

    def store_blocks_for_reuse(self, request_id, request, pin):
        self._store(request_id, whole_blocks_only=False)

    def remove_sequence(self, request_id, request, pin=False):
        self._store(request_id, whole_blocks_only=False)
        self.sequences.pop(request_id, None)
        self._evict()

    def find_new_context_block(self, tokens, request):
        whole = (key for key in self._keys(request) if len(key[1]) == self.tokens_per_block)
        return next((key for key in whole if key not in self._by_age), None)

    def get_remaining_blocks_to_completion(self, request, window):
        held = self.sequences[request.request_id].length if request.request_id in self.sequences else 0
        return self._blocks_for(min(request.prompt_len + request.max_new_tokens, window)) - self._blocks_for(held)

    def get_kv_cache_stats(self):
        used = sum(self._blocks_for(sequence.length) for sequence in self.sequences.values())
        return Record(
            max_num_blocks=self.max_num_blocks,
            used_num_blocks=used,
            free_num_blocks=self.max_num_blocks - used,
            num_free_blocks_per_window_size={self._window: self.max_num_blocks - used},
            allocated_bytes=0,
        )

    def _blocks_for(self, length):
        return -(-length // self.tokens_per_block)

    def _reuses_for(self, request):
        return self.enable_block_reuse and not request.is_dummy_request

    def _keys(self, request):
        """The last token has not been an input, so no block holds it."""
        before, tokens = hash((request.cache_salt_id, request.lora_task_id)), request.tokens[:-1]
        for start in range(0, len(tokens), self.tokens_per_block):
            yield (key := (before, tuple(tokens[start : start + self.tokens_per_block])))
            before = hash(key)

    def _reusable(self, request):
        """Whole blocks are shared. The start of one more is copied."""
        blocks, size = [], self.tokens_per_block
        for before, tokens in self._keys(request):
            offered = self._stored.get(before, {})
            if len(tokens) == size and tokens in offered:
                blocks.append(offered[tokens])
                continue
            matches = ((_shared_length(tokens, held), block) for held, block in offered.items())
            count, block = max(matches, key=lambda match: match[0], default=(0, []))
            return [*blocks, block[:count] + [_NOT_COMPUTED] * (size - count)], len(blocks) * size + count
        return blocks, len(blocks) * size

    def _store(self, request_id, *, whole_blocks_only):
        if not ((sequence := self.sequences.get(request_id)) and self._reuses_for(sequence.request)):
            return
        keys = list(self._keys(sequence.request))
        if whole_blocks_only and keys and len(keys[-1][1]) < self.tokens_per_block:
            keys.pop()
        # From the end, so that a block is evicted before those that precede it.
        for (before, tokens), block in reversed(list(zip(keys, sequence.blocks, strict=False))):
            self._stored[before].setdefault(tokens, block)
            self._by_age[before, tokens] = None
            self._by_age.move_to_end((before, tokens))
        sequence.stored_blocks = len(keys)

    def _evict(self):
        private = sum(len(sequence.blocks) - sequence.stored_blocks for sequence in self.sequences.values())
        while self._by_age and len(self._by_age) + private > self.max_num_blocks:
            (before, tokens), _ = self._by_age.popitem(last=False)
            del self._stored[before][tokens]
            if not self._stored[before]:
                del self._stored[before]


def _shared_length(one, other):
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


class CacheTransceiver:
    """Every transfer succeeds by the next check, and brings the right keys and values."""

    def __init__(self, cache, *_):
        self._cache, self._sending = cache, []

    def respond_and_send_async(self, request):
        first = request.tokens[request.prompt_len :][:1]
        request.context_phase_params = ContextPhaseParams(first, request.request_id, b"rig", request.py_draft_tokens)
        self._sending.append(request.request_id)

    def check_context_transfer_status(self, at_least):
        """A cache is fetched only after the response that names it has gone out."""
        sent = [id for id in self._sending if self._cache.sequences[id].request.has_sent_all]
        self._sending = [id for id in self._sending if id not in sent]
        return sent, []

    def request_and_receive_async(self, request):
        self._cache.sequences[request.request_id].write(request.tokens, range(request.prompt_len))
        request.state = LlmRequestState.DISAGG_GENERATION_TRANS_COMPLETE

    def check_gen_transfer_status(self, at_least):
        pass

    def cancel_request(self, request):
        return True
