"""A small HTTP client for OpenAI-compatible servers. It uses no proxy and follows no redirect."""

import contextlib
import http.client
import json
import os
import re
import ssl
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..base.files import BadInput

KEY_VARIABLE = "OPENAI_API_KEY"
MAX_REPLY_BYTES = 64 * 1024 * 1024


class Unreachable(Exception):
    def with_advice(self, if_down: str) -> str:
        return f"{self} {if_down}"


class TlsFailure(Unreachable):
    """The TLS handshake failed. The server did answer, so advice for a server that is down would mislead."""

    def with_advice(self, if_down: str) -> str:
        return str(self)


def server_url(given: str) -> str:
    """The server's root, from its address with or without `http://` and `/v1`."""
    url = re.sub(
        r"(/v1(/chat/completions|/responses|/messages|/models)?)?/*$",
        "",
        given if "://" in given else f"http://{given}",
    )
    try:
        parts = urllib.parse.urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isascii()
    except ValueError:
        is_usable = False
    if not is_usable or re.search(r"[\s@?#]", url):
        raise BadInput("That is not a server's address, such as http://localhost:8000. A key goes in OPENAI_API_KEY.")
    return url


def key_in_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{KEY_VARIABLE} holds characters that cannot go in an HTTP header.")
    return key or None


@dataclass
class Exchange:
    status: int = 0
    text: str = ""  # the body, unless it was an event stream
    events: list[tuple[float, str]] | None = None  # each event's data, and the second at which it came
    event_names: list[str] = field(default_factory=list)  # each event's name, or "" if it has none
    seconds: float = 0.0
    broken: str | None = None  # why the reply stopped short
    timed_out: bool = False


@dataclass
class Client:
    url: str
    api_key: str | None = field(default_factory=key_in_environment, repr=False)
    timeout: float = 60.0  # for a whole exchange

    def get(self, path: str) -> Exchange:
        return self._exchange("GET", path, None)

    def post(self, path: str, body: Any) -> Exchange:
        return self._exchange("POST", path, json.dumps(body).encode())

    def key_advice(self) -> str:
        """What to tell the user when the server has refused a request for want of a valid API key."""
        if self.api_key:
            return f"{self.url} does not accept the key in {KEY_VARIABLE}. Put one of the server's keys there."
        return f"{self.url} needs a key. Put one of the server's keys in {KEY_VARIABLE}."

    def _exchange(self, method: str, path: str, body: bytes | None) -> Exchange:
        parts = urllib.parse.urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        if path == "/v1/messages":
            headers |= {"anthropic-version": "2023-06-01"} | ({"x-api-key": self.api_key} if self.api_key else {})
        exchange, started = Exchange(), time.monotonic()
        with contextlib.closing(kind(parts.hostname or "", parts.port, timeout=self.timeout)) as connection:
            try:
                connection.connect()
            except ssl.SSLError as error:
                raise TlsFailure(_tls_problem(self.url, error)) from error
            except OSError as error:
                raise Unreachable(f"Cannot connect to {self.url}: {error.strerror or error}.") from error
            try:
                connection.request(method, parts.path + path, body, headers)
                self._read(connection.getresponse(), exchange, started)
            except TimeoutError:
                exchange.broken, exchange.timed_out = f"no complete reply within {self.timeout:g} s", True
            except (OSError, http.client.HTTPException) as error:
                exchange.broken = f"the connection broke ({type(error).__name__})"
        exchange.seconds = time.monotonic() - started
        return exchange

    def _read(self, response: http.client.HTTPResponse, exchange: Exchange, started: float) -> None:
        exchange.status = response.status
        if "text/event-stream" not in response.headers.get("content-type", ""):
            exchange.text = b"".join(self._chunks(response, started)).decode(errors="replace")
            return
        exchange.events, pending = [], b""
        for chunk in self._chunks(response, started):
            *blocks, pending = (pending + chunk).replace(b"\r\n", b"\n").split(b"\n\n")
            for block in blocks:
                if (data := _field(block, b"data:")) is not None:
                    exchange.events.append((time.monotonic() - started, data))
                    exchange.event_names.append(_field(block, b"event:") or "")

    def _chunks(self, response: http.client.HTTPResponse, started: float) -> Iterator[bytes]:
        size = 0
        while chunk := response.read1(1 << 16):
            size += len(chunk)
            if time.monotonic() - started > self.timeout:
                raise TimeoutError
            if size > MAX_REPLY_BYTES:
                raise http.client.LineTooLong("reply")
            yield chunk


def _tls_problem(url: str, error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"{url} answers, but its certificate is not trusted: {error.verify_message.rstrip('.')}. It must be in "
            "date and name that host. If you made it yourself, put the path of a copy in SSL_CERT_FILE."
        )
    return f"{url} answers, but TLS failed ({error.reason}). If no proxy adds TLS there, use http://."


def _field(event: bytes, prefix: bytes) -> str | None:
    lines = [line.removeprefix(prefix).strip() for line in event.split(b"\n") if line.startswith(prefix)]
    return b"\n".join(lines).decode(errors="replace") if lines else None
