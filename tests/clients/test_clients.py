"""Real clients finish a tool loop while the scripted model damages its headers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import hosts
from support.harmony import NAMELESS_CALL, THOUGHT, WANTS_ROME, header
from support.needs import needs

HERE = Path(__file__).parent
CLIENTS = hosts.TESTS.parent / ".venv-clients"
CODEX = CLIENTS / "npm" / "node_modules" / ".bin" / "codex"
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1", "TRTLLM_SRC": ""}
DAMAGED_ANSWER = "<|channel|>final It is sunny.<|return|>"
OTHER_CLIENTS = ["agents-responses", "agents-chat", "langchain-chat", "langchain-responses"]


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def server(request):
    with hosts.serve(request.param, yaml="enable_chunked_prefill: true\n") as running:  # Codex's prompt is long
        yield running


def run(command, **options):
    env = os.environ | QUIET | options.pop("env", {})
    done = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("way", ["whole", "stream"])
@pytest.mark.parametrize(
    ("python", "client"),
    [
        *(pytest.param(sys.executable, f"openai-{api}", id=f"openai2-{api}") for api in ("chat", "responses")),
        *(
            pytest.param(CLIENTS / "bin" / "python", name, id=name, marks=needs(paths=[CODEX]))
            for name in ["openai-chat", "openai-responses", *OTHER_CLIENTS]
        ),
    ],
)
def test_python_client(server, python, client, way):
    prompt = server.script(first=NAMELESS_CALL, **WANTS_ROME)
    # The rig takes its script from the last input: the first result leads to a second call, the second to an answer.
    answer = server.script(first=DAMAGED_ANSWER)
    again = server.script(first=f'{THOUGHT}{header()}{{"city":"Oslo"}}]<|return|>'.replace("<|message|>{", "{"))
    printed = run([python, HERE / "drive.py", client, f"{server.url}/v1", way, prompt, again, answer])
    assert json.loads(printed) == {"answer": "It is sunny.", "calls": ["Rome", "Oslo"]}
    history = server.engine_requests(answer)[0]["prompt"]
    assert history.index('"Rome"') < history.index(again.strip()) < history.index('"Oslo"')


@needs(paths=[CODEX])
@pytest.mark.parametrize("slow", [False, True], ids=["quick", "slower-than-its-idle-timeout"])
def test_codex(server, tmp_path, slow):
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir(), work.mkdir()
    (home / "config.toml").write_text((HERE / "codex.toml").read_text().replace("URL", f"{server.url}/v1"))
    answer = server.script(first=DAMAGED_ANSWER)
    (work / "second").write_text(answer)
    again = server.script(first='<|channel|>analysis to=exec_command {"cmd":"cat second"}<|call|>')
    (work / "first").write_text(again)
    call = {"name": "exec_command", "arguments": {"cmd": "cat first"}}
    # Nothing is sent while a call is being written. Slowly, that is over 15 s, against a timeout of 13 s.
    pace = {"accepted": [0], "step_seconds": 0.7} if slow else {}
    prompt = server.script(first=header("!!!"), call=call, **pace)
    command = [CODEX, "exec", "--skip-git-repo-check", "--sandbox", "read-only", prompt]
    assert run(command, cwd=work, env={"CODEX_HOME": str(home)}).strip() == "It is sunny."
    assert not slow or sum(entry["steps"] for entry in server.engine_requests(prompt)) * 0.7 > 15
