"""Real text that none of us wrote, from the installed packages, and a way to play it as a model's output."""

import gettext
import json
import random
import sysconfig
from pathlib import Path

from cpu_rig import model
from support.harmony import FINAL, NEXT, THINK, header
from support.turns import VOCABULARY, play
from trtllm_harmony_fix.harmony.events import Kind, Text
from trtllm_harmony_fix.harmony.tools import Call

PACKAGES = Path(sysconfig.get_path("purelib"))
SUFFIXES = {".py", ".json", ".md", ".rst", ".txt", ".csv", ".log", ".h", ".c", ".js", ".html", ".xml", ".toml", ".mo"}
CHARACTERS = 40_000  # of each file


def _text(path):
    """A .mo file holds a program's messages in another language, and often another script."""
    if path.suffix != ".mo":
        return path.read_text(encoding="utf-8", errors="replace")
    with path.open("rb") as file:
        return "\n".join(gettext.GNUTranslations(file)._catalog.values())


def texts(folders, count, seed=0):
    """Each kind of file takes its turn, so that the rare ones are not drowned by Python."""
    chance, by_kind = random.Random(seed), {}
    for path in sorted({path for folder in folders for path in folder.rglob("*")}):
        if (path.suffix in SUFFIXES or path.name == "METADATA") and "trtllm_harmony" not in str(path):
            by_kind.setdefault(path.suffix, []).append(path)
    order = [(turn, path) for paths in by_kind.values() for turn, path in enumerate(chance.sample(paths, len(paths)))]
    for _, path in sorted(order):
        try:
            text = _text(path)
        except (OSError, ValueError, LookupError):  # not ours to read, or not what its name says
            continue
        start = chance.randrange(max(1, len(text) - CHARACTERS))
        if (text := text[start : start + CHARACTERS]).strip():
            yield path, text
            if not (count := count - 1):
                return


def what_went_wrong(text, seed=0):
    """Plays the text as reasoning and an answer, and then as a call's arguments. None if every byte arrived."""
    chance = random.Random(seed)
    way = {"sizes": [chance.randint(1, 6) for _ in range(3)], "stream": chance.random() < 0.7}
    arguments = json.dumps({"city": text}, ensure_ascii=chance.random() < 0.2)
    body = VOCABULARY.encode(text)
    said = play([*model.encode(THINK), *body, *model.encode(NEXT + FINAL), *body], **way)
    called = play([*model.encode(header()), *VOCABULARY.encode(arguments), *model.encode("<|call|>")], **way)
    if faults := said.faults + called.faults:
        return faults
    pieces = "".join(event.text for event in called.sent if isinstance(event, Text) and event.kind is Kind.CALL)
    is_right = (said.result.reasoning, said.result.content) == (text, text) and arguments.startswith(pieces)
    is_right = is_right and called.sent[-1] == Call("get_weather", arguments)
    return None if is_right and said.engine.prefixes == called.engine.prefixes == [""] else "the text changed"
