import openai
import pytest

from support import hosts


@pytest.fixture(scope="session", params=hosts.ALL_HOSTS)
def host(request):
    return request.param


@pytest.fixture(scope="session", params=["plain", pytest.param("workers", marks=pytest.mark.slow)])
def server(request, host):
    """Our server with Eagle3, once as it comes and once with postprocess workers and a stream interval."""
    workers = "num_postprocess_workers: 1\nstream_interval: 3\n" if request.param == "workers" else ""
    with hosts.serve(host, yaml=workers) as running:
        running.host, running.has_workers = host, bool(workers)
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
