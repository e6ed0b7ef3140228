import pytest

from support import hosts
from support.agents import KEY, NPM, Desk, dead_end_proxy
from support.conversations import LIKE_A_RECIPE


@pytest.fixture(scope="session", params=hosts.MAIN_HOSTS)
def server(request):
    with hosts.serve(request.param, "--harmony-api-key", f"another,{KEY}", yaml=LIKE_A_RECIPE) as running:
        running.http.headers["x-api-key"] = KEY
        yield running


@pytest.fixture
def new_desk(server, tmp_path_factory):
    with dead_end_proxy() as proxy:
        yield lambda: Desk(server, tmp_path_factory.mktemp("desk"), proxy.server_address[1])
    assert proxy.caught == [], "the client tried to reach another host"


@pytest.fixture
def desk(new_desk):
    return new_desk()


@pytest.fixture
def claude(desk):
    desk.connect("claude")
    desk.env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return [
        NPM / ".bin" / "claude",
        "--print",
        "--permission-mode=acceptEdits",
        "--output-format=stream-json",
        "--verbose",
    ]


@pytest.fixture
def codex(desk):
    desk.connect("codex", ".codex/config.toml")
    quiet = [
        "check_for_update_on_startup",
        "analytics.enabled",
        "feedback.enabled",
        "features.apps",
        "features.plugins",
    ]
    options = [*(f"{name}=false" for name in quiet), "otel.exporter=none", "otel.metrics_exporter=none"]
    command = [NPM / ".bin" / "codex", "exec", "--json", "--skip-git-repo-check", "--sandbox=workspace-write"]
    return command + [f"--config={option}" for option in options]


@pytest.fixture
def opencode(desk):
    desk.connect("opencode", ".config/opencode/opencode.json")
    switches = ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE"]
    desk.env |= {f"OPENCODE_DISABLE_{name}": "1" for name in switches} | {"npm_config_offline": "true"}
    return [NPM / ".bin" / "opencode", "run", "--format=json", "--thinking"]
