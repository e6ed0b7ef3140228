"""Runs something once the model has loaded and the event loop is up, before the first request is served."""

from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class OnStartup:
    """Middleware, because a server with a lifespan of its own ignores start-up handlers."""

    def __init__(self, app: ASGIApp, action: Callable[[], Awaitable[None]]) -> None:
        self._app, self._action = app, action

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_after_action(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                await self._action()
            await send(message)

        await self._app(scope, receive, send_after_action if scope["type"] == "lifespan" else send)
