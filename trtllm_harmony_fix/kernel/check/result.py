"""What a check of the kernel found."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

# Rounding to bf16 costs under 1%. One key too many or too few in a window of 128 costs several times this.
TOLERANCE = 0.02


class NotChecked(Exception):
    """The kernel could not be checked, and the message says why. This never counts as a pass."""

    def to_json(self) -> dict[str, Any]:
        return {"checked": False, "reason": str(self), "stock": None, "edited": None}


@dataclass(frozen=True)
class Measurement:
    # For each case, the error at each token position. It is infinite where the output is not a finite number.
    errors: Mapping[str, tuple[float, ...]]

    @property
    def max_error(self) -> float:
        return max(max(errors) for errors in self.errors.values())

    @property
    def agrees(self) -> bool:
        return self.max_error <= TOLERANCE

    def to_json(self) -> dict[str, Any]:
        cases = {case: [_number(error) for error in errors] for case, errors in self.errors.items()}
        return {"agrees": self.agrees, "max_error": _number(self.max_error), "cases": cases}

    def lines(self, title: str) -> Iterator[str]:
        yield f"{title}: error in %, for each token of a step (* is over {TOLERANCE:.0%})"
        width = max(map(len, self.errors))
        for case, errors in self.errors.items():
            cells = (f"{100 * error:7.1f}{'*' if error > TOLERANCE else ' '}" for error in errors)
            yield f"  {case:{width}}{''.join(cells)}".rstrip()


@dataclass(frozen=True)
class KernelComparison:
    device: str
    stock: Measurement
    edited: Measurement  # the same as `stock` if there are no `edits`
    edits: tuple[str, ...]
    obstacle: str | None  # why a defect could not be edited
    ran_several_blocks: bool
    controls_agree: bool  # the stock kernel is right in the cases that neither defect touches

    def to_json(self) -> dict[str, Any]:
        return {
            "checked": True,
            "device": self.device,
            "tolerance": TOLERANCE,
            "edits": list(self.edits),
            "obstacle": self.obstacle,
            "ran_several_blocks": self.ran_several_blocks,
            "controls_agree": self.controls_agree,
            "stock": self.stock.to_json(),
            "edited": self.edited.to_json(),
        }

    def lines(self) -> Iterator[str]:
        yield from self.stock.lines("Stock")
        if self.edits:
            yield from self.edited.lines(f"Edited ({', '.join(self.edits)})")
        if not self.ran_several_blocks:
            yield "Not checked: several thread blocks for one request, which releases launch from about 1.3.0rc20."
        yield f"On {self.device}, {self._verdict()}"

    def _verdict(self) -> str:
        stock = f"the stock kernel is {'right' if self.stock.agrees else 'wrong'}"
        remedy = "Start with --harmony-engine no-speculation."
        if self.edits and self.edited.agrees:
            return f"{stock}, and the edited kernel is right."
        if self.edits:
            return f"{stock}, and the edited kernel is wrong. {remedy}"
        if self.stock.agrees:
            return f"{stock}."
        return f"{stock}, and cannot be repaired: {self.obstacle or 'no edit applies to it'}. {remedy}"


def _number(error: float) -> float | None:
    return round(error, 5) if math.isfinite(error) else None
