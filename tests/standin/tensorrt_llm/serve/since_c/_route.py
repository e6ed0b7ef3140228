"""The route class, which decodes msgpack and drops untrusted hints. A middleware runs before it, and gets neither."""

from fastapi import Request
from fastapi.routing import APIRoute


class _Request(Request):
    async def json(self):
        if self.headers.get("x-trtllm-msgpack") == "1":
            import msgspec

            body = msgspec.msgpack.decode(await self.body())
        else:
            body = await super().json()
        if isinstance(body, dict) and not self.app.state.trust_kv_hints:
            body.pop("kv_hints", None)
        return body


class Route(APIRoute):
    def get_route_handler(self):
        handler = super().get_route_handler()

        async def handle(request):
            return await handler(_Request(request.scope, request.receive))

        return handle
