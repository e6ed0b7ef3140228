class PerfMetricsMiddleware:
    """Keeps the records that a request has made by the time its last bytes leave."""

    def __init__(self, app, written):
        self.app, self.written = app, written

    async def __call__(self, scope, receive, send):
        records = scope.setdefault("state", {}).setdefault("perf_metrics_records", [])

        async def write_and_send(message):
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self.written += records
            await send(message)

        await self.app(scope, receive, write_and_send)
