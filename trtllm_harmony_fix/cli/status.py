"""`trtllm-harmony status`"""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import NoReturn

import click

from ..base.files import BadInput
from ..base.terminal import clipped, wrapped
from ..check.client import Client, server_url
from .server_pages import SECONDS, StatusPage, StatusPart, get_page, read_page

_REFRESH_SECONDS = 2.0
_FAULTS_SHOWN = 3
_KEYS_SHOWN = 6


class _SelfTestResult(StatusPart):
    result: str


class _Counters(StatusPart):
    turns: dict[str, int]
    faults: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    read_ahead_tokens: int
    reasoning_restored: int


class _Time(StatusPart):
    recent_median: float | None


class _Times(StatusPart):
    time_to_first_token_seconds: _Time
    time_per_output_token_seconds: _Time


class _DraftCounts(StatusPart):
    steps: int
    accepted: dict[int, int]


class _KeyUse(StatusPart):
    running: int
    waiting: int
    turns: int
    prompt_tokens: int
    generated_tokens: int


class _GuardState(StatusPart):
    speculation: bool


class _FullStatus(StatusPage):
    version: str
    guard: _GuardState
    self_test: _SelfTestResult | None = None
    front_ends: int = 1
    requests_running: int
    requests_waiting: int = 0
    keys: dict[str, _KeyUse] = {}  # noqa: RUF012 (pydantic copies it)
    key_file_problem: str | None = None
    counters: _Counters
    times: _Times
    drafts: _DraftCounts | None


@click.command()
@click.argument("url", default="localhost:8000")
@click.option("--watch", is_flag=True, help=f"Show it again every {_REFRESH_SECONDS:g} seconds, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, or with --watch one a line.")
def status(url: str, watch: bool, as_json: bool) -> None:
    """Show a running server at a glance.

    URL is localhost:8000 unless given. An API key comes from OPENAI_API_KEY. It exits 1 if the server is not healthy.
    """
    server = Client(server_url(url), timeout=SECONDS)
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(server, as_json)
        return
    text, is_healthy = _status_and_health(server, as_json)
    click.echo(text)
    raise SystemExit(0 if is_healthy else 1)


def _watch(server: Client, as_json: bool) -> NoReturn:
    """Shows the status again and again.

    An error is shown in its place, so the watch survives a restart of the server.
    """
    while True:
        try:
            text = _status_and_health(server, as_json)[0]
        except BadInput as error:
            facts = {"url": server.url, "healthy": False, "error": str(error)}
            text = json.dumps(facts) if as_json else wrapped(str(error))
        if not as_json:
            click.clear()
        click.echo(text)
        time.sleep(_REFRESH_SECONDS)


def _status_and_health(server: Client, as_json: bool) -> tuple[str, bool]:
    advice = "Only a server that this release of trtllm-harmony-serve started has that page."
    page, health = read_page(server, "/harmony/status", _FullStatus, advice), get_page(server, "/health")
    is_healthy = health.status == 200
    if as_json:
        return json.dumps({"url": server.url, "healthy": is_healthy, **page.model_dump(mode="json")}), is_healthy
    state = "healthy" if is_healthy else f"NOT HEALTHY: {health.broken or f'/health gives HTTP {health.status}'}"
    rows = [("Health", state + (f"; self-test: {page.self_test.result}" if page.self_test else "")), *_rows(page)]
    lines = [f"{server.url}, trtllm-harmony-fix {page.version}", "", *(f"{name:<12}{text}" for name, text in rows)]
    return "\n".join(map(clipped, lines)), is_healthy


def _rows(page: _FullStatus) -> Iterator[tuple[str, str]]:
    counters, turns = page.counters, page.counters.turns
    if off := [f"{hook.name} ({hook.state})" for hook in page.hooks if hook.state != "applied"]:
        yield "Off", ", ".join(off)
    yield "Context", f"{page.context.tokens:,} tokens, set by {page.context.set_by}" if page.context else "not known"
    if page.front_ends > 1:
        yield "Front ends", f"{page.front_ends}. The requests and turns below are those of one alone."
    yield "Running", f"{page.requests_running} request{'s' * (page.requests_running != 1)}"
    if page.requests_waiting:
        yield "Waiting", f"{page.requests_waiting:,} turn{'s' * (page.requests_waiting != 1)}"
    yield from _keys(page)
    yield "Speed", _speed(page.times)
    yield "Tokens", f"{counters.prompt_tokens:,} in prompts, {counters.generated_tokens:,} generated"
    hits = f"{counters.cached_tokens / counters.prompt_tokens:.0%}" if counters.prompt_tokens else "none"
    yield "Cache hits", f"{hits} of prompt tokens; {counters.read_ahead_tokens:,} were read ahead"
    yield from _acceptance(page)
    failed, clean = turns.get("unrecoverable", 0), turns.get("clean", 0)
    yield "Turns", f"{sum(turns.values()):,} in all, {clean:,} clean, {failed:,} failed"
    abandoned = turns.get("disconnected", 0) + turns.get("cancelled", 0)
    yield "Unfinished", f"{turns.get('truncated', 0):,} cut at a length limit, {abandoned:,} abandoned"
    repairs = f"{turns.get('recovered', 0):,} recovered, {turns.get('resumed', 0):,} resumed"
    yield "Repairs", f"{repairs}; reasoning put back {counters.reasoning_restored:,} times"
    for code in sorted(counters.faults, key=counters.faults.__getitem__, reverse=True)[:_FAULTS_SHOWN]:
        yield "", f"{counters.faults[code]:,} {code}"


def _keys(page: _FullStatus) -> Iterator[tuple[str, str]]:
    """The rows about API keys. The keys with the most running and waiting requests come first."""
    if page.key_file_problem:
        yield "Key file", "NOT USABLE, so the last good keys stay. The log says why."
    by_use = sorted(page.keys.items(), key=lambda item: (-item[1].running - item[1].waiting, -item[1].turns))
    for place, (name, use) in enumerate(by_use[:_KEYS_SHOWN]):
        so_far = f"{use.turns:,} turn{'s' * (use.turns != 1)}, {use.prompt_tokens + use.generated_tokens:,} tokens"
        yield "" if place else "Keys", f"{name}: {use.running} running, {use.waiting} waiting; {so_far}"
    if more := by_use[_KEYS_SHOWN:]:
        yield "", f"and {len(more)} more, which --json shows"


def _speed(times: _Times) -> str:
    first, each = times.time_to_first_token_seconds.recent_median, times.time_per_output_token_seconds.recent_median
    if first is None:
        return "no turn yet"
    return f"first token in {first:.2f} s" + (f", then {1 / each:,.0f} tokens/s" if each else "") + " (recent turns)"


def _acceptance(page: _FullStatus) -> Iterator[tuple[str, str]]:
    if not page.guard.speculation:
        yield "Acceptance", "speculation is off"
    elif not (drafts := page.drafts):
        yield "Acceptance", "not known: the hook sampler-audit does not report"
    elif not drafts.steps:
        yield "Acceptance", "no step yet"
    else:
        yield "Acceptance", f"{1 + sum(drafts.accepted.values()) / drafts.steps:.2f} tokens a step"
        if shares := [f"{position}: {count / drafts.steps:.0%}" for position, count in sorted(drafts.accepted.items())]:
            yield "", "drafts by position, " + "  ".join(shares)
