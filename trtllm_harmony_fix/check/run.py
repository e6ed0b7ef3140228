"""Sends the scenarios to a server, and collects the results."""

import dataclasses
import datetime
import json
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import click

from ..base.files import BadInput
from ..base.terminal import printable
from .battery import Body, Scenario, with_results
from .classify import CLEAN, classify
from .client import KEY_VARIABLE, Client, Exchange, Unreachable, key_in_environment, server_url
from .greedy import greedy_tokens
from .messages_replies import read_messages
from .own_requests import with_chat_fields
from .replies import field_at, read_chat
from .responses_replies import read_responses
from .results import CheckResults, JudgedReply

INTERRUPTED = "it was interrupted"
_ROUTES = {
    "chat": ("/v1/chat/completions", read_chat),
    "responses": ("/v1/responses", read_responses),
    "messages": ("/v1/messages", read_messages),
}
_MAX_TIMEOUTS_IN_A_ROW = 3
_QUICK_SECONDS = 10.0
# The keys of /harmony/status that are saved with the results.
_ABOUT_THE_ENGINE = ("version", "plan", "engine", "kernel", "context", "guard")


class CheckJob(NamedTuple):
    scenarios: Sequence[Scenario]  # sent in order, one at a time
    stream: bool


def streamed_and_not(scenarios: Sequence[Scenario], repeat: int) -> list[CheckJob]:
    return [CheckJob([scenario], stream) for _ in range(repeat) for scenario in scenarios for stream in (False, True)]


class Checker:
    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        timeout: float,
        concurrency: int,
        speculation: bool = True,
        api_key: str | None = None,
    ) -> None:
        self._extra_fields = {} if speculation else {"speculation": False}
        self._client = Client(server_url(url), api_key or key_in_environment(), timeout)
        self._short_timeout_client = dataclasses.replace(self._client, timeout=min(timeout, _QUICK_SECONDS))
        try:
            listing = self._short_timeout_client.get("/v1/models")
            if listing.status == 401 or (listing.status == 403 and not model):
                raise BadInput(self._client.key_advice())
            self._models = [model] if model else self._find_models(listing)
            status = self.status()
            if not speculation:
                self._require_per_request(status)
        except Unreachable as error:
            raise BadInput(error.with_advice("Is the server up? A large model takes minutes to load.")) from error
        started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self.results = CheckResults(
            url=self._client.url,
            model=self._models[0],
            started=started,
            concurrency=concurrency,
            replies=[],
            server=status and {key: status[key] for key in _ABOUT_THE_ENGINE if key in status},
            speculation_off=not speculation,
        )

    def status(self) -> dict[str, Any] | None:
        """The server's /harmony/status, or None if it is not a trtllm-harmony server."""
        try:
            status = _parsed(self._short_timeout_client.get("/harmony/status"))
        except ValueError:
            return None
        return status if isinstance(status, dict) and "counters" in status else None

    def run(self, jobs: Sequence[CheckJob], *, with_greedy: bool) -> CheckResults:
        """Runs the jobs. After Ctrl-C, or if the server goes away, it returns the results so far."""
        try:
            before = self._turn_counts()
            try:
                self._run_jobs(jobs)
            except KeyboardInterrupt:  # the server's counts of repaired turns are still read below
                self.results.stopped_early = INTERRUPTED
            if before and (after := self._turn_counts()):
                self.results.repairs = {name: after[name] - before[name] for name in after}
            if with_greedy and not self.results.stopped_early:
                self.results.greedy = greedy_tokens(self._client, self.results.model, self._extra_fields)
        except KeyboardInterrupt:
            self.results.stopped_early = INTERRUPTED
        except Unreachable as error:
            self.results.stopped_early = self.results.stopped_early or f"the server went away: {error}"
        return self.results

    def _run_jobs(self, jobs: Sequence[CheckJob]) -> None:
        # The threads append to this list themselves, so that Ctrl-C cannot lose a reply on its way to this thread.
        rows: list[JudgedReply] = []
        label = f"Checking {printable(self.results.model)[:30]}"
        try:
            # Unlike concurrent.futures, this pool does not make Ctrl-C wait for a slow reply.
            with ThreadPool(min(self.results.concurrency, len(jobs))) as pool:
                finished = pool.imap_unordered(lambda job: rows.extend(self._replies(job)), jobs)
                with click.progressbar(finished, len(jobs), label, show_pos=True, file=sys.stderr) as bar:
                    for _ in bar:
                        if sum(row.timed_out for row in rows[-_MAX_TIMEOUTS_IN_A_ROW:]) == _MAX_TIMEOUTS_IN_A_ROW:
                            self.results.stopped_early = "the server is too slow for this --timeout"
                            return
        finally:
            self.results.replies = list(rows)

    def _replies(self, job: CheckJob) -> Iterator[JudgedReply]:
        for scenario in job.scenarios:
            yield from self._converse(scenario, job.stream)

    def _converse(self, scenario: Scenario, stream: bool) -> Iterator[JudgedReply]:
        (path, read), body = _ROUTES[scenario.api], self._request(scenario, stream)
        for turn in range(1, scenario.turns + 1):
            exchange = self._client.post(path, body)
            reply = read(exchange)
            if reply.error and self._client.api_key:
                reply.error = reply.error.replace(self._client.api_key, f"${KEY_VARIABLE}")
            reply_class, detail = classify(
                with_chat_fields(scenario.api, body),
                reply,
                call_due=scenario.call_due and turn == 1,
                may_be_cut=scenario.may_be_cut,
            )
            yield JudgedReply(
                scenario=scenario.name,
                api=scenario.api,
                stream=stream,
                turn=turn,
                offers_tools=bool(body.get("tools")),
                reply_class=reply_class,
                detail=detail,
                timed_out=exchange.timed_out,
                **vars(reply),
            )
            if reply_class != CLEAN or not reply.calls or turn == scenario.turns:
                return
            body = with_results(scenario.api, body, reply)

    def _request(self, scenario: Scenario, stream: bool) -> Body:
        body = {key: value for key, value in scenario.body.items() if key != "stream_options"} | {"stream": stream}
        body |= self._extra_fields
        if stream and scenario.api == "chat":
            body["stream_options"] = {"include_usage": True}
        return body if body.get("model") in self._models else body | {"model": self._models[0]}

    def _find_models(self, exchange: Exchange) -> list[str]:
        where = f"{self._client.url}/v1/models"
        try:
            first, *others = [str(model["id"]) for model in _parsed(exchange)["data"]]
        except (ValueError, LookupError, TypeError) as error:
            cause = exchange.broken or f"HTTP {exchange.status}, {printable(exchange.text[:80])!r}"
            raise BadInput(
                f"{where} lists no model ({cause}). Is this an OpenAI-compatible server? Try --model."
            ) from error
        return sorted([first, *others], key=lambda name: "gpt-oss" not in name)

    def _require_per_request(self, status: dict[str, Any] | None) -> None:
        """Raises BadInput unless the server can turn speculation off for one request.

        The status decides, because another server may accept the `speculation` field and ignore it.
        """
        reason, speculates = field_at(status, "per_request", "reason"), field_at(status, "plan", "speculation")
        if not field_at(status, "per_request"):
            reason = "it is not a trtllm-harmony-serve that was started with --harmony-per-request"
        if reason or not speculates:
            reason = printable(str(reason or "it does not use speculation at all"))
            raise BadInput(f"{self._client.url} cannot turn speculation off for a request: {reason}.")

    def _turn_counts(self) -> dict[str, int] | None:
        """How many turns the server has recovered and resumed, or None if that is not known.

        It is not known with several front ends: each counts its own turns, and any of them may answer.
        """
        status = self.status()
        turns = field_at(status, "front_ends") in (None, 1) and field_at(status, "counters", "turns")
        return {outcome: turns[outcome] for outcome in ("recovered", "resumed")} if turns else None


def _parsed(exchange: Exchange) -> Any:
    return json.loads(exchange.text if exchange.status == 200 else "")
