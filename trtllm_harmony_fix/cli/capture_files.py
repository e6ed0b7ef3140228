"""Reads captures from the files that users hand us."""

from pathlib import Path
from typing import Any

from ..base.files import BadInput, read_json
from ..serving.capture import BadCapture, Capture

REPORT_FORMAT = "trtllm-harmony-report"


def captures_in(path: Path, line: int, value: Any) -> list[Capture]:
    """A capture, or those in a report."""
    is_report = isinstance(value, dict) and value.get("format") == REPORT_FORMAT
    if is_report and not (isinstance(value.get("captures"), list) and value["captures"]):
        raise BadInput.at(path, line, "the report holds no capture")
    try:
        return [Capture.from_json(one) for one in (value["captures"] if is_report else [value])]
    except BadCapture as error:
        raise BadInput.at(path, line, str(error)) from error


def read_captures(path: Path) -> list[Capture]:
    return captures_in(path, *read_json(path))
