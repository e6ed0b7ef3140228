"""Plays real text as reasoning, answers and arguments. Exits 1 unless every byte arrives, with no fault or resume."""

import argparse
import collections
import sys
import sysconfig
from pathlib import Path

from support import corpus

FOLDERS = [corpus.PACKAGES, *map(Path, [sysconfig.get_path("stdlib"), "/usr/share/locale", "/var/log/apt"])]


def main(files, seed):
    kinds, characters, wrong = collections.Counter(), 0, 0
    for number, (path, text) in enumerate(corpus.texts(FOLDERS, files, seed)):
        kinds[path.suffix or path.name] += 1
        characters += len(text)
        if problem := corpus.what_went_wrong(text, number):
            wrong += 1
            print(f"{path}: {problem}", flush=True)
    print(f"{kinds.total()} files, {characters:,} characters, each played three ways: {wrong} wrong.", dict(kinds))
    return bool(wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(main(**vars(parser.parse_args())))
