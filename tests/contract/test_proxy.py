"""The real nginx, set up as docs/sharing.md says."""

import json
import re
import ssl
import subprocess

import httpx
import pytest

from support import hosts, loopback
from support.commands import harmony
from support.conversations import LIKE_A_RECIPE
from support.needs import needs

NGINX, CHAT = "/usr/sbin/nginx", "/v1/chat/completions"
pytestmark = [pytest.mark.slow, needs(programs=[NGINX, "openssl"])]
GUIDE = (hosts.TESTS.parent / "docs" / "sharing.md").read_text(encoding="utf-8").partition("## Behind a proxy")[2]
AROUND_THE_GUIDES = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    proxy_read_timeout 1s;  # in place of the default, a minute
    include spark.conf;
}
"""
SLOWLY = {"accepted": [0], "step_seconds": 0.1}


def in_the_guide(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def server(request):
    with hosts.serve(request.param, yaml=LIKE_A_RECIPE) as running:
        yield running


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    command = in_the_guide("sh").replace("DNS:spark.local", "IP:127.0.0.1")
    subprocess.run(["sh", "-c", command], cwd=folder, check=True, capture_output=True)
    return folder / "spark.crt"


@pytest.fixture(scope="module")
def proxy(server, certificate):
    folder, address = certificate.parent, f"127.0.0.1:{loopback.free_port()}"
    site = in_the_guide("nginx")
    for theirs, ours in [
        ("http://127.0.0.1:8000", server.url),
        ("listen 443", f"listen {address}"),
        ("/etc/nginx/", ""),
    ]:
        assert theirs in site
        site = site.replace(theirs, ours)
    (folder / "spark.conf").write_text(site)
    (folder / "nginx.conf").write_text(AROUND_THE_GUIDES)
    transport = httpx.HTTPTransport(verify=ssl.create_default_context(cafile=certificate), retries=6)
    with (
        subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx,
        httpx.Client(base_url=f"https://{address}", transport=transport, trust_env=False, timeout=60) as client,
    ):
        try:
            client.get("/health").raise_for_status()
            yield client
        finally:
            nginx.terminate()


def asking(marker, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": marker}], **fields}


@pytest.mark.parametrize("route", [CHAT, "/v1/responses", "/v1/messages"])
def test_a_stream_is_not_held_back(server, proxy, route):
    """The whole reply would fit in nginx's buffer, which would then go out only at the end."""
    marker = server.script(reasoning="Hm.", answer="One.", accepted=[0], step_seconds=0.3)
    body = {"input": marker} if route == "/v1/responses" else asking(marker, max_tokens=99)
    with proxy.stream("POST", route, json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        assert next(lines) and not server.engine_requests(marker)
        assert "One" in "".join(lines)


def test_a_large_body_and_a_long_silence_pass(server, proxy):
    marker = server.script(answer=(answer := "One two three four five six seven eight nine ten."), **SLOWLY)
    response = proxy.post(CHAT, content=json.dumps(asking(marker)) + " " * (8 << 20))
    assert response.json()["choices"][0]["message"]["content"] == answer
    assert server.engine_requests(marker)[0]["steps"] * SLOWLY["step_seconds"] > 1.5


def test_a_page_at_the_proxys_own_address_may_call(proxy):
    assert proxy.post(CHAT, json=asking("Hi"), headers={"origin": str(proxy.base_url)}).status_code == 200


def test_connect_gives_the_proxys_address(proxy, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert f"OPENAI_BASE_URL={proxy.base_url}/v1" in harmony("connect", "openai", str(proxy.base_url)).stdout


@pytest.mark.parametrize("command", [("connect", "codex"), ("status",), ("check",)], ids=lambda words: words[0])
def test_a_failure_of_tls_is_not_taken_for_a_server_that_is_down(server, proxy, command):
    causes = {str(proxy.base_url): "certificate is not trusted", server.url.replace("http", "https"): "use http://"}
    for url, cause in causes.items():
        result = harmony(*command, url)
        assert result.exit_code == 2 and cause in result.stderr
        assert not re.search("Cannot connect|Start trtllm|Is the server up", result.stderr)
