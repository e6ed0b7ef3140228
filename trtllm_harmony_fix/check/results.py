"""The results of a check, as they are saved and summed up. See docs/checking.md."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jsonschema

from ..base.files import BadInput, read_json
from .verdict import CLEAN, FAULTS, UNSUPPORTED

FORMAT, VERSION = "trtllm-harmony-check", 1
Row = dict[str, Any]  # one reply: what was asked, its class, and the fields of a Received
_Z = 1.96
_TEXT, _AMOUNT = {"type": "string"}, {"type": ["number", "null"], "minimum": 0, "maximum": 1e15}
_ROW = {
    **dict.fromkeys(["probe", "api", "detail"], _TEXT),
    **dict.fromkeys(["seconds", "first_token_seconds", "output_tokens"], _AMOUNT),
    "class": {"enum": [CLEAN, UNSUPPORTED, *FAULTS]},
    "stream": {"type": "boolean"},
    "calls": {"type": "array"},
}
_FILE = {
    **dict.fromkeys(["url", "model", "started"], _TEXT),
    "concurrency": {"type": "integer"},
    "stopped_early": {"type": ["string", "null"]},
    "repairs": {"type": ["object", "null"], "additionalProperties": {"type": "integer"}},
    "greedy": {"type": "object", "additionalProperties": {"type": "array", "items": {"type": "integer"}}},
    "replies": {"type": "array", "items": {"type": "object", "properties": _ROW, "required": list(_ROW)}},
}
_OPTIONAL = {
    "speculation_off": {"type": "boolean"},
    "baseline": {"type": ["object", "null"], "properties": _FILE, "required": list(_FILE)},
}


@dataclass
class Results:
    url: str
    model: str
    started: str
    concurrency: int
    stopped_early: str | None = None  # why
    repairs: dict[str, int] | None = None  # turns that our own server recovered or resumed meanwhile
    greedy: dict[str, list[int]] = field(default_factory=dict)
    replies: list[Row] = field(default_factory=list)
    speculation_off: bool = False  # every request said `"speculation": false`
    baseline: "Results | None" = None  # the same check of the same server, with speculation off

    def runs(self, label: str = "") -> dict[str, "Results"]:
        """For a comparison. The baseline comes first, since the others are held against the first."""
        if not self.baseline:
            return {label: self}
        off, on = (f"{label}, {side}" if label else f"speculation {side}" for side in ("off", "on"))
        return {off: self.baseline, on: dataclasses.replace(self, baseline=None)}

    @property
    def failure(self) -> str | None:
        """Why this is not a pass, if it is not."""
        summary = summarise(self.replies)
        if summary["faults"]:
            return f"{summary['faults']} of {summary['judged']} replies have a fault"
        if not summary["judged"]:
            return "no reply could be judged"
        with_tools = [row for row in self.replies if row.get("offers_tools")]
        if with_tools and all(row["class"] == UNSUPPORTED for row in with_tools):
            return "the server refused every request with tools"
        if self.baseline and self.baseline.failure and not self.stopped_early:
            return f"with speculation off, {self.baseline.failure}"
        return self.stopped_early

    def to_json(self) -> dict[str, Any]:
        verdict = {"passed": self.failure is None, "summary": summarise(self.replies)}
        fields = vars(self) | {"baseline": self.baseline and self.baseline.to_json()}
        return {"format": FORMAT, "version": VERSION, **verdict, **fields}

    @classmethod
    def read(cls, path: Path) -> "Results":
        line, data = read_json(path)
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise BadInput.at(path, line, "not a result of `trtllm-harmony check --out`")
        if data.get("version") != VERSION:
            raise BadInput.at(
                path, line, f"version {data.get('version')!r} is not {VERSION}; upgrade trtllm-harmony-fix"
            )
        validator = jsonschema.Draft202012Validator({"properties": _FILE | _OPTIONAL, "required": list(_FILE)})
        if error := jsonschema.exceptions.best_match(validator.iter_errors(data)):
            raise BadInput.at(path, line, f"{error.json_path}: {error.message[:200]}")
        results = cls(**{key: data[key] for key in _FILE}, speculation_off=data.get("speculation_off", False))
        if baseline := data.get("baseline"):
            results.baseline = cls(**{key: baseline[key] for key in _FILE}, speculation_off=True)
        return results


def summarise(rows: Sequence[Row]) -> dict[str, Any]:
    """Rates leave out what the server refused. Speed is the median over the replies that arrived."""
    classes = collections.Counter(row["class"] for row in rows)
    judged = len(rows) - classes[UNSUPPORTED]
    arrived = [row for row in rows if row["class"] not in (UNSUPPORTED, "error")]
    return {
        "judged": judged,
        "faults": judged - classes[CLEAN],
        "classes": dict(classes),
        "fault_rate_interval": wilson(judged - classes[CLEAN], judged),
        "first_token_seconds": _median(row["first_token_seconds"] for row in arrived),
        "tokens_per_second": _median(
            r["output_tokens"] / r["seconds"] for r in arrived if r["output_tokens"] and r["seconds"]
        ),
    }


def wilson(count: int, total: int) -> tuple[float, float]:
    """The 95% interval for a rate."""
    if not total:
        return 0.0, 1.0
    middle, spread = count + _Z**2 / 2, _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    return max(0.0, (middle - spread) / (total + _Z**2)), min(1.0, (middle + spread) / (total + _Z**2))


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.median(known) if known else None
