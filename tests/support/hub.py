"""A Hugging Face hub of our own, on loopback: as much of its HTTP interface as a download uses."""

import contextlib
import hashlib
import json
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
LOADED = {
    "config.json": b'{"model_type": "gpt_oss"}',
    "tokenizer.json": b"{}",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
    **{name: name.encode() * 4000 for name in SHARDS},
}
NOT_LOADED = {"original/model.safetensors": b"o" * 9000, "metal/model.bin": b"m" * 9000, "model.gguf": b"g" * 9000}


class Hub(ThreadingHTTPServer):
    """Every repository has the same files, except `gone/...`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commit = LOADED | NOT_LOADED, "a" * 40
        self.sent, self.refused = [], set()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        if "/gone/" in path:
            return self._reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/models/") and "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(c), "oid": _digest(c)} for n, c in hub.files.items()]
            return self._reply(json.dumps(tree).encode())
        if path.startswith("/api/models/"):
            files = [{"rfilename": name} for name in hub.files]
            return self._reply(json.dumps({"id": "a/b", "sha": hub.commit, "siblings": files}).encode())
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name not in hub.files or (name in hub.refused and self.command == "GET"):
            return self._reply(b"", 403)
        if self.command == "GET":
            hub.sent.append(name)
        return self._reply(hub.files[name], 200, {"X-Repo-Commit": hub.commit, "ETag": _digest(hub.files[name])})

    do_HEAD = do_GET

    def _reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def running():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
