"""The context that the engine really has, and the memory that it is given."""

import ctypes
import json
import mmap
import os
import shutil
from types import SimpleNamespace

import pytest

from support import hosts
from support.harmony import NAMELESS_CALL, TOOLS, WANTS_ROME
from support.plans import plan_for
from trtllm_harmony_fix.trtllm.facts import engine_facts, worker_figures
from trtllm_harmony_fix.trtllm.lookup import Upstream

pytestmark = pytest.mark.slow
CHUNKED = "enable_chunked_prefill: true\n"


@pytest.mark.parametrize("host", ["A", "B", "D", hosts.REAL])
@pytest.mark.parametrize(("speculation", "context"), [(True, 3200 - 15), (False, 3200 - 1)])
def test_a_small_cache_sets_the_context(host, speculation, context):
    with hosts.serve(host, speculation=speculation, yaml=CHUNKED + "kv_cache_config: {max_tokens: 3200}\n") as server:
        assert hosts.status(server)["context"] == {"tokens": context, "set_by": "KV cache"}
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == context
        assert "holds 3200 tokens: 1 full conversation at a time" in server.log()
        length = server.chat(marker := server.script()).usage["prompt_tokens"]
        assert server.engine_requests(marker)[0]["max_tokens"] == context - length
        reply = server.chat((marker := server.script()) + "word" + " word" * (context - length))
        assert f"is {context} tokens" in json.loads(reply.error)["error"]["message"]
        assert server.engine_requests(marker) == []


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_no_request_or_resume_asks_for_the_blocks_that_padded_graphs_keep(host):
    yaml = CHUNKED + "kv_cache_config: {max_tokens: 3200}\ncuda_graph_config: {enable_padding: true}\n"
    with hosts.serve(host, yaml=yaml) as server:
        marker = server.script(first=NAMELESS_CALL, **WANTS_ROME)
        assert server.chat(marker, tools=TOOLS).calls
        hosts.eventually(lambda: len(server.engine_requests(marker)) == 2)
        reserved = {len(entry["prompt_tokens"]) + entry["max_tokens"] for entry in server.engine_requests(marker)}
        assert reserved == {hosts.status(server)["context"]["tokens"]} == {3200 - 6 * 32 - 15}


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_a_large_cache_leaves_the_models_context(host):
    with hosts.serve(host, yaml=CHUNKED + "kv_cache_config: {max_tokens: 400000}\n") as server:
        assert hosts.status(server)["context"] == {"tokens": 131072, "set_by": "max_seq_len"}
        assert "3 full conversations at a time" in server.log()


@pytest.mark.parametrize(
    ("of_worker", "cache_tokens", "context"),
    [
        (131072, 400_000, (131072, "max_seq_len")),  # later releases add no token for overlap
        (131072, None, (131072, "max_seq_len")),
        (131073, 4096, (131072, "max_seq_len")),
        (131072, 131072, (131071, "KV cache")),
        (64_000, None, (63_999, "KV cache")),
    ],
)
def test_only_a_cache_that_is_too_small_is_named(of_worker, cache_tokens, context):
    server = Upstream(SimpleNamespace(llm=SimpleNamespace(args={"max_seq_len": 131072}), model_config=object()))
    facts = engine_facts(server, plan_for({}), {"max_seq_len": of_worker, "cache_tokens": cache_tokens})
    assert (facts.context.tokens, facts.context.setting) == context


@pytest.mark.parametrize(("manager", "tokens"), [("KVCacheManager", 3200), ("KVCacheManagerV2", None)])
def test_the_pages_of_cache_manager_v2_are_not_taken_for_tokens(manager, tokens):
    cache = type(manager, (), {"blocks_in_primary_pool": 100, "tokens_per_block": 32})()
    assert worker_figures(SimpleNamespace(engine=SimpleNamespace(kv_cache_manager=cache)))["cache_tokens"] == tokens


def resident_share(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = (ctypes.c_ubyte * (len(mapped) // mmap.PAGESIZE))()
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages) == 0
    return sum(page & 1 for page in pages) / len(pages)


def checkpoint(folder):
    """As a download leaves it: a link to a file that may not have reached the disk yet."""
    shutil.copytree(hosts.TESTS / "rig" / "model", folder)
    (blob := folder / "blob").write_bytes(os.urandom(16 << 20))
    (folder / "model.safetensors").symlink_to(blob)
    return blob


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(
    ("flags", "share"), [([], 0), (["--harmony-skip", "release-weights"], 1), (["--harmony-engine", "stock"], 1)]
)
def test_the_weights_leave_the_page_cache(host, flags, share, tmp_path):
    with (probe := checkpoint(tmp_path / "probe")).open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if resident_share(probe):
        pytest.skip("this file system keeps its files in memory")
    files = [checkpoint(tmp_path / name) for name in ("model", "draft")]
    yaml = f"speculative_config: {{decoding_type: Eagle, max_draft_len: 3, speculative_model_dir: {tmp_path}/draft}}\n"
    with hosts.serve(host, *flags, model=tmp_path / "model", speculation=False, yaml=yaml):
        assert [resident_share(file) for file in files] == pytest.approx([share, share], abs=0.05)
