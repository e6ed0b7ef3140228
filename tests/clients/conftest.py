import pytest

from support import hosts
from support.agents import Desk, dead_end_proxy


@pytest.fixture(scope="session", params=hosts.MAIN_HOSTS)
def server(request):
    with hosts.serve(request.param, yaml="enable_chunked_prefill: true\n") as running:  # agents' prompts are long
        yield running


@pytest.fixture
def desk(server, tmp_path):
    with dead_end_proxy() as proxy:
        yield Desk(server, tmp_path, proxy.server_address[1])
    assert proxy.caught == [], "the client tried to reach another host"
