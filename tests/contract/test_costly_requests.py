"""No request takes the server from the others. scripts/bench measures what these cost."""

import resource

import psutil
import pytest

from support import hosts
from support.costly_requests import COSTLY, outcome, responses, send

pytestmark = pytest.mark.slow
ROOM = 700 << 20  # bytes of address space, beyond what the server has once it has answered a large request


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def capped(request):
    with hosts.serve(request.param, yaml="enable_chunked_prefill: true\n", env={"MALLOC_ARENA_MAX": "2"}) as server:
        assert server.chat("Hi " * 50_000).status == 200
        most = psutil.Process(server.process.pid).memory_info().vms + ROOM
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (most, most))
        yield server


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_request_is_refused_or_served_under_a_cap_on_memory(capped, name):
    build, expected = COSTLY[name]
    response = send(capped, *build(capped))
    assert outcome(response) == expected, response.text[:500]
    assert response.status_code == 200 or len(response.text) < 5_000
    assert capped.chat("Hi").content == "Done." and "Traceback" not in capped.log()


def test_a_response_that_is_not_kept_says_so(capped):
    forgotten = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a" * (9 << 20)}]}
    said = [forgotten, {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "Hi"}]
    kept, too_large = (send(capped, *responses(input=items)).json() for items in (said[1:], said))
    assert (kept["store"], too_large["store"]) == (True, False)
    assert [capped.http.get(f"/v1/responses/{one['id']}").status_code for one in (kept, too_large)] == [200, 404]
