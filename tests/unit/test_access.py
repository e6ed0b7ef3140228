import asyncio

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from trtllm_harmony_fix.base.keys import KeyRing
from trtllm_harmony_fix.base.origins import is_allowed
from trtllm_harmony_fix.launch.settings import SettingError, Settings
from trtllm_harmony_fix.serving.access import KeyCheck, OriginCheck, key_name_of

ANN, BOB = "ann-secret", "bob-secret"
PAGE = "https://chat.example.com"


async def say_owner(scope, receive, send):
    await PlainTextResponse(key_name_of(scope))(scope, receive, send)


async def greet(socket):
    await socket.accept()
    await socket.send_text(key_name_of(socket.scope))
    await socket.close()


@pytest.fixture(scope="module")
def client():
    routes = [Route("/health", lambda _: PlainTextResponse("")), WebSocketRoute("/socket", greet), Mount("", say_owner)]
    middleware = [Middleware(OriginCheck, [PAGE]), Middleware(KeyCheck, KeyRing([ANN, BOB]))]
    with TestClient(Starlette(routes=routes, middleware=middleware)) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "owner"),
    [
        ({"authorization": f"Bearer {ANN}"}, "key-1"),
        ({"authorization": f"bearer  {BOB} "}, "key-2"),
        ({"x-api-key": BOB}, "key-2"),
        ({"x-api-key": BOB, "authorization": "Bearer for-another-server"}, "key-2"),
        ({"x-api-key": "for-another-server", "authorization": f"Bearer {ANN}"}, "key-1"),
        ({}, None),
        ({"authorization": ANN}, None),
        ({"authorization": "Bearer "}, None),
        ({"authorization": f"Bearer {ANN[:-1]}"}, None),
        ({"authorization": f"Bearer {ANN},{BOB}"}, None),
        ({"x-api-key": b"\xe9" + ANN.encode()}, None),
    ],
)
def test_a_key_in_either_header_names_the_owner(client, headers, owner):
    response = client.post("/mounted/anything", headers=headers)
    if owner:
        assert response.text == owner
    else:
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        assert response.json()["error"]["code"] == "invalid_api_key" and "secret" not in response.text


def test_only_health_is_open(client):
    assert client.get("/health").status_code == client.head("/health").status_code == 200
    for method, path in [("POST", "/health"), ("GET", "/health_generate"), ("GET", "/health/x"), ("OPTIONS", "/")]:
        assert client.request(method, path).status_code == 401


def test_refusals_on_messages_have_anthropics_shape(client):
    assert client.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert client.post("/v1/messages", headers={"origin": "null"}).json()["error"]["type"] == "permission_error"


@pytest.mark.parametrize("check", [KeyCheck(say_owner, KeyRing([ANN])), OriginCheck(say_owner, [])])
def test_a_refused_body_is_never_read(check):
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/", "headers": [(b"origin", PAGE.encode())]}
    asyncio.run(check(scope, None, send))
    assert sent[0]["status"] in (401, 403)


def test_websockets_are_checked_too(client):
    with client.websocket_connect("/socket", headers={"x-api-key": BOB, "origin": PAGE}) as socket:
        assert socket.receive_text() == "key-2"
    for headers in ({}, {"x-api-key": BOB, "origin": "https://other.example"}):
        with pytest.raises(WebSocketDisconnect), client.websocket_connect("/socket", headers=headers):
            pass


@pytest.mark.parametrize("origin", [PAGE, "http://localhost:5173", "tauri://localhost"])
def test_an_allowed_page_gets_its_preflight_with_no_key_and_can_read_a_401(client, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    preflight = client.options("/v1/responses", headers=asked | {"origin": origin})
    assert preflight.status_code == 200 and preflight.headers["access-control-allow-origin"] == origin
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    refused = client.post("/v1/responses", headers={"origin": origin})
    assert refused.status_code == 401 and refused.headers["access-control-allow-origin"] == origin


@pytest.mark.parametrize("method", ["OPTIONS", "POST", "GET"])
def test_another_page_is_refused_even_with_a_key(client, method):
    headers = {"origin": "https://other.example", "x-api-key": ANN, "access-control-request-method": "POST"}
    response = client.request(method, "/v1/models", headers=headers)
    assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    assert "--harmony-allow-origin" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "origin",
    [
        *("http://localhost", "https://localhost:3000", "http://127.0.0.1:8080", "http://[::1]:1", "http://0.0.0.0:80"),
        *("http://tauri.localhost", "tauri://localhost", "file://", "app://.", "app://obsidian.md"),
        *("vscode-webview://1a2b", "vscode-file://vscode-app", "chrome-extension://abcdef", "capacitor://localhost"),
    ],
)
def test_local_pages_and_installed_programs_need_no_naming(origin):
    assert is_allowed(origin, "spark:8000", [])


@pytest.mark.parametrize(
    "origin",
    [
        *("null", "http://localhost.example.com", "http://127.0.0.1.example.com", "http://notlocalhost", "http://"),
        *("http://localhost@example.com", "http://example.com/localhost", "http://10.0.0.5:3000", "ipfs://abc"),
        *("http://spark:3000", "http://[::1", "localhost"),
    ],
)
def test_others_do(origin):
    assert not is_allowed(origin, "spark:8000", [PAGE])
    assert is_allowed(origin, "spark:8000", ["*"])


@pytest.mark.parametrize("host", ["spark:8000", "spark-1a2b.local:8000", "192.168.1.7:8000", "[fd00::7]:8000"])
def test_the_servers_own_page_may_call_it(host):
    assert is_allowed(f"http://{host}", host, [])


def test_a_public_name_that_was_pointed_at_the_server_may_not():
    assert not is_allowed("http://rebound.example:8000", "rebound.example:8000", [])


@pytest.mark.parametrize(
    ("named", "allowed", "refused"),
    [
        ("HTTPS://Chat.Example.com:443/", PAGE, "http://chat.example.com"),
        ("http://a.example:3000, null", "null", "http://a.example:3001"),
        ("https://*.example.com", PAGE, "https://chat.example.com.other.example"),
        ("http://a.example:*", "http://a.example:3000", "http://a.example.other.example"),
    ],
)
def test_origins_as_users_write_them(named, allowed, refused):
    origins = Settings.load({"TRTLLM_HARMONY_ALLOW_ORIGIN": named}).allow_origin
    assert is_allowed(allowed, "", origins) and not is_allowed(refused, "", origins)


@pytest.mark.parametrize("named", ["chat.example.com", "https://chat.example.com/app", "https://", "localhost:3000"])
def test_what_is_no_origin_is_refused_with_an_example(named):
    with pytest.raises(SettingError, match=PAGE):
        Settings.load({"TRTLLM_HARMONY_ALLOW_ORIGIN": named})


def test_keys_as_users_write_them():
    settings = Settings.load({"TRTLLM_HARMONY_API_KEY": f" {ANN}, {BOB},\r\n{ANN},"})
    assert settings.api_key == (ANN, BOB) and "secret" not in repr(settings)


@pytest.mark.parametrize("text", [",", f"{ANN} {BOB}", f"\N{LEFT DOUBLE QUOTATION MARK}{ANN}"])
def test_a_bad_key_is_refused_and_not_quoted(text):
    with pytest.raises(SettingError, match="--harmony-api-key") as raised:
        Settings.load({"TRTLLM_HARMONY_API_KEY": text})
    assert "secret" not in str(raised.value)
