import json
import re
import sys

import pytest

from support import hosts
from support.harmony import RECOVERABLE_CALL, SOUND_CALL, TOOLS

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
RESPONSES = {"model": "m", "input": "Hi"}
RESPONSES_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]


def is_refused(server, path, body):
    response = server.http.post(path, json=body)
    return response.status_code == 400 and response.json()["error"]["code"] == "speculation_fix_missing"


@pytest.mark.parametrize("host", hosts.ALL_HOSTS)
def test_without_hooks_only_requests_with_tools_are_refused(host):
    with hosts.serve(host, "--harmony-skip", "all", "--harmony-engine", "stock") as server:
        assert is_refused(server, "/v1/chat/completions", CHAT | {"tools": TOOLS})
        assert is_refused(server, "/v1/chat/completions/", CHAT | {"tools": TOOLS, "stream": True})
        assert is_refused(server, "/v1/responses", RESPONSES | {"tools": RESPONSES_TOOLS})
        assert is_refused(server, "/v1/messages/batches", {"requests": [{"params": {"tools": TOOLS}}]})
        assert server.chat('Say "tools"').content == "Done."
        passed_on = server.http.post("/v1/responses", json=RESPONSES | {"tools": []})
        assert passed_on.status_code == (200 if host in ("C", "D") else 400)  # theirs asks for log probabilities
        assert server.http.post("/v1/chat/completions", content=b"{broken").status_code == 400
        status = hosts.status(server)
        assert {hook["state"] for hook in status["hooks"]} == {"skipped"}
        assert status["guard"]["rejects_tools"] and status["counters"]["guard_rejections"] == 4
        assert "speculation_fix_missing" in server.log()


WITHOUT_SAMPLING = """
from tensorrt_llm.serve.openai_protocol import ChatCompletionRequest as Request
holder = next(base for base in Request.__mro__ if "to_sampling_params" in vars(base))
del holder.to_sampling_params
from trtllm_harmony_fix.cli.serve import main; main()
"""
WITHOUT_SWITCH = """
from tensorrt_llm.serve.openai_server import OpenAIServer
build = OpenAIServer.__init__
def __init__(self, *args, **kwargs):
    build(self, *args, **kwargs)
    del self.use_harmony
OpenAIServer.__init__ = __init__
from trtllm_harmony_fix.cli.serve import main; main()
"""


@pytest.mark.parametrize(
    ("program", "detail"),
    [
        (WITHOUT_SAMPLING, "ChatCompletionRequest.to_sampling_params is missing"),
        (WITHOUT_SWITCH, "does not use Harmony"),
    ],
    ids=["seen-before-loading", "seen-after"],
)
@pytest.mark.slow
def test_a_release_that_the_hooks_do_not_fit_is_left_to_the_guard(program, detail):
    with hosts.serve("B", command=[sys.executable, "-c", program]) as server:
        status = hosts.status(server)
        (chat,) = [hook for hook in status["hooks"] if hook["name"] == "chat"]
        assert chat["state"] == "unfit" and detail in chat["detail"]
        assert is_refused(server, "/v1/chat/completions", CHAT | {"tools": TOOLS})
        assert status["guard"]["rejects_tools"] and status["self_test"]["result"] != "clean"
        assert re.search("Hooks? chat.*: unfit", server.log())


@pytest.mark.parametrize("host", ["C", "D"])
@pytest.mark.slow
def test_any_route_that_we_do_not_answer_is_refused_by_itself(host):
    with hosts.serve(host, "--harmony-skip", "messages") as server:
        for path in ("/v1/messages", "/v1/completions", "/v2/anything"):
            assert is_refused(server, path, {"tools": TOOLS})
        assert server.http.post("/v1/messages", json={}).status_code == 404
        assert server.chat(server.script(first=RECOVERABLE_CALL), tools=TOOLS).calls


@pytest.mark.slow
def test_warn_serves_and_says_so():
    with hosts.serve("B", "--harmony-skip=all", env={"TRTLLM_HARMONY_UNFIXED": "warn"}) as server:
        assert server.chat(server.script(first=SOUND_CALL), tools=TOOLS).calls
        assert "can be lost in silence" in server.log()


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_exit_stops_before_the_weights_load(host):
    flags = ("--harmony-skip", "chat", "--harmony-unfixed", "exit")
    with pytest.raises(RuntimeError, match="exit status 1") as raised, hosts.serve(host, *flags):
        pass
    assert "Not starting" in str(raised.value) and "Loading weights" not in str(raised.value)


@pytest.mark.slow
def test_without_speculation_nothing_is_refused():
    with hosts.serve("B", "--harmony-skip", "all", "--harmony-unfixed", "exit", speculation=False) as server:
        assert server.chat(server.script(first=SOUND_CALL), tools=TOOLS).calls
        assert "can be lost in silence" in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_reject_refuses_them_without_speculation_too(host):
    with hosts.serve(host, "--harmony-skip", "chat", "--harmony-unfixed", "reject", speculation=False) as server:
        assert is_refused(server, "/v1/chat/completions", CHAT | {"tools": TOOLS})
        assert server.chat("Hi").content == "Done."


@pytest.mark.slow
def test_other_models_are_not_guarded(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
    with hosts.serve("B", "--harmony-skip", "all", "--harmony-unfixed", "exit", model=tmp_path) as server:
        assert server.chat(server.script(first="Plain text."), tools=TOOLS).content == "Plain text."


@pytest.mark.slow
def test_launcher_exits_if_even_the_guard_does_not_fit(tmp_path):
    (tmp_path / "tensorrt_llm").mkdir()
    (tmp_path / "tensorrt_llm" / "__init__.py").touch()
    done = hosts.run(None, [*hosts.OURS, "model"], {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 2 and "Not even the guard fits" in done.stderr and "Traceback" not in done.stderr
