"""Rewrites the tables that the docs take from the code, each between `<!-- NAME -->` and `<!-- end -->`."""

import re
from pathlib import Path

from trtllm_harmony_fix.base.catalogue import FEATURES, SERVER_HOOKS, SWITCHES, WORKER_HOOKS, IfUnfit
from trtllm_harmony_fix.base.releases import Change
from trtllm_harmony_fix.harmony.faults import Fault
from trtllm_harmony_fix.launch.settings import OPTIONS

DOCS = Path(__file__).parent.parent / "docs"


def features(kind, listed):
    rows = [(f"[`{one.name}`]({one.link})", one.reason, one.removal) for one in listed]
    return [(kind, "Why", "It can go when"), *rows]


TABLES = {
    "faults": [("Code", "Meaning", "Remedy"), *((f"`{f.code}`", f.meaning, f.remedy.value) for f in Fault)],
    "flags": [("Flag", "Meaning"), *((f"`{o.flag}{f' {o.metavar}' if o.metavar else ''}`", o.help) for o in OPTIONS)],
    "server_hooks": features("Hook", SERVER_HOOKS),
    "worker_hooks": features("Hook", WORKER_HOOKS),
    "releases": [("From", "Change", "Source"), *((one.since, one.meaning, one.source) for one in Change)],
    "switches": features("Switch", SWITCHES),
    "unfit": [
        ("If this does not fit", "Then"),
        *((f"`{one.name}`", one.if_unfit.value) for one in FEATURES.values() if one.if_unfit is not IfUnfit.WARN),
        ("Any other", IfUnfit.WARN.value),
    ],
}


def table(found):
    head, *rows = TABLES[found[1]]
    lines = [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (head, ["---"] * len(head), *rows)
    ]
    return "\n".join([f"<!-- {found[1]} -->", *lines, "<!-- end -->"])


def up_to_date(page):
    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", table, page.read_text(encoding="utf-8"), flags=re.DOTALL)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(up_to_date(page), encoding="utf-8")
