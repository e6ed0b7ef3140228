"""Starts the server at each draft length, measures it, and saves after every round."""

import collections
import hashlib
import json
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ..base.files import BadInput, write_file
from ..base.terminal import clipped, printable
from ..check.battery import Scenario
from ..check.client import Unreachable
from ..check.replies import field_at
from ..check.results import CheckResults
from ..check.run import INTERRUPTED, Checker
from ..kernel.check.on_gpu import installed_kernel_check
from ..launch.machine import machine_facts
from .progress import TuningProgress
from .record import Round, Trial, Tuning
from .server import DidNotStart, serving
from .starts import Start
from .work import jobs_of_round

RECORD_NAME = "tune.json"
_WRITTEN_HERE = re.compile(r"recipe\.yml|options\.yml|report\.md|length-.*\.(json|log)")
_SAME_MACHINE = ("versions", "gpu")
_REPORT_SECONDS = 1.2  # the engine's workers report their counts once a second


class NotMeasured(Exception):
    pass


@dataclass(frozen=True)
class Workload:
    own_requests: Sequence[Scenario]
    concurrency: int
    rounds: int
    timeout: float
    start_timeout: float

    def described(self) -> dict[str, Any]:
        """A description of the workload for the record. It holds no prompt, only a hash of the user's own requests."""
        digest = hashlib.sha256(json.dumps([request.body for request in self.own_requests]).encode()).hexdigest()
        own = f"{len(self.own_requests)} of the user's own (SHA-256 {digest[:12]})"
        return {"requests": own if self.own_requests else "the built-in tool loops", "concurrency": self.concurrency}


class Tuner:
    def __init__(self, start: Start, workload: Workload, folder: Path) -> None:
        self._start, self._workload, self._folder = start, workload, folder
        self.tuning = self._saved_or_new()

    def run(self, trials: Sequence[Trial]) -> None:
        """Measures each trial that still lacks rounds. Ctrl-C stops the server, and loses only the round under way."""
        progress = TuningProgress(trials, self._workload.rounds)
        for trial in trials:
            if trial.failure:  # try a failed trial again, as the cause may have been fixed
                trial.failure, trial.rounds = None, []
            if len(trial.rounds) >= self._workload.rounds:
                click.echo(f"{trial.label.capitalize()} has been measured already.", err=True)
                continue
            log = self._folder / f"{trial.file_stem}.log"
            try:
                self._serve_and_measure(trial, log, progress)
            except (DidNotStart, NotMeasured, Unreachable) as error:
                cause = self._start.redactor.text(str(error).rstrip("."))
                trial.failure = f"{cause}. Its log is {log.name}."
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                click.echo(printable(f"Skipping {trial.label}: {trial.failure} It ends:"), err=True)
                click.echo(f"  {clipped(self._start.redactor.text(last_line), 300)}", err=True)
                self._save(trial)

    def _serve_and_measure(self, trial: Trial, log: Path, progress: TuningProgress) -> None:
        progress.starting(trial, 0)
        with tempfile.TemporaryDirectory() as recipe:
            self._start.write_recipe(Path(recipe), trial.draft_length)
            arguments = ["--harmony-recipe", recipe, *(["--harmony-engine", "stock"] if trial.unrepaired else [])]
            began = time.monotonic()
            with serving(
                arguments,
                self._start.environment,
                log,
                self._workload.start_timeout,
                lambda seconds: progress.starting(trial, seconds),
            ) as url:
                trial.start_seconds = time.monotonic() - began
                self._measure(trial, url, progress)

    def _measure(self, trial: Trial, url: str, progress: TuningProgress) -> None:
        if trial.draft_length and not field_at(self._checker(url).status(), "plan", "speculation"):
            raise NotMeasured("the server turned speculation off, to be safe")
        progress.warming_up(trial)
        greedy = self._send(url, 0, with_greedy=True).greedy
        steps_before, accepted_before = self._draft_counts(trial, url)
        while len(trial.rounds) < self._workload.rounds:
            progress.measuring(trial)
            began = time.monotonic()
            results = self._send(url, len(trial.rounds) + 1)
            seconds = time.monotonic() - began
            results.greedy, results.options = greedy, self._start.options_to_save(trial.draft_length)
            steps, accepted = self._draft_counts(trial, url)
            trial.rounds.append(
                Round(
                    seconds=seconds,
                    results=results,
                    draft_steps=steps - steps_before,
                    accepted=accepted - accepted_before,
                )
            )
            steps_before, accepted_before = steps, accepted
            self._save(trial)

    def _send(self, url: str, number: int, *, with_greedy: bool = False) -> CheckResults:
        jobs = jobs_of_round(number, self._workload.own_requests, self._workload.concurrency)
        results = self._checker(url).run(jobs, with_greedy=with_greedy)
        if results.stopped_early == INTERRUPTED:
            raise KeyboardInterrupt
        if results.stopped_early:
            raise NotMeasured(results.stopped_early)
        return results

    def _draft_counts(self, trial: Trial, url: str) -> tuple[int, collections.Counter[int]]:
        """The number of steps that verified drafts, and the drafts accepted by position, since the server started."""
        if trial.draft_length:
            time.sleep(_REPORT_SECONDS)
        drafts = field_at(self._checker(url).status(), "drafts") or {"steps": 0, "accepted": {}}
        return drafts["steps"], collections.Counter({int(at): count for at, count in drafts["accepted"].items()})

    def _checker(self, url: str) -> Checker:
        workload = self._workload
        try:
            return Checker(url, timeout=workload.timeout, concurrency=workload.concurrency, api_key=self._start.api_key)
        except BadInput as error:
            raise NotMeasured("the server stopped answering") from error

    def _save(self, trial: Trial) -> None:
        write_file(self._folder / RECORD_NAME, json.dumps(self.tuning.to_json()) + "\n")
        if trial.rounds:
            write_file(self._folder / f"{trial.file_stem}.json", json.dumps(trial.results().to_json()) + "\n")

    def _saved_or_new(self) -> Tuning:
        machine, record = machine_facts(), self._folder / RECORD_NAME
        conditions = self._start.described() | self._workload.described()
        saved = Tuning.read(record) if record.exists() else None
        if not saved:
            _prepare_folder(self._folder)
        elif any(trial.rounds for trial in saved.trials):
            then = saved.conditions | {key: saved.machine.get(key) for key in _SAME_MACHINE}
            now = conditions | {key: machine[key] for key in _SAME_MACHINE}
            if changed := sorted(key for key in then | now if then.get(key) != now.get(key)):
                cause = f"its measurements differ from these in {', '.join(changed)}. Give another --out."
                raise BadInput.at(self._folder, None, cause)
            return saved
        kernel_check = self._start.redactor.ours(installed_kernel_check())
        tuning = Tuning(conditions=conditions, machine=machine, kernel_check=kernel_check)
        write_file(record, json.dumps(tuning.to_json()) + "\n")
        return tuning


def _prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = sorted(path.name for path in folder.iterdir() if _WRITTEN_HERE.fullmatch(path.name))
    except OSError as error:
        raise BadInput.at(folder, None, error.strerror or str(error)) from error
    if taken:
        raise BadInput.at(folder, None, f"its {taken[0]} would be overwritten. Give another --out.")
