import pytest

from support import hosts
from support.agents import KEY, Desk, dead_end_proxy
from support.conversations import LIKE_A_RECIPE


@pytest.fixture(scope="session", params=hosts.MAIN_HOSTS)
def server(request):
    with hosts.serve(request.param, "--harmony-api-key", f"another,{KEY}", yaml=LIKE_A_RECIPE) as running:
        running.http.headers["x-api-key"] = KEY
        yield running


@pytest.fixture
def desk(server, tmp_path):
    with dead_end_proxy() as proxy:
        yield Desk(server, tmp_path, proxy.server_address[1])
    assert proxy.caught == [], "the client tried to reach another host"
