"""Plays one wrong token at each place of sound turns. Exits 1 if a call is lost, or visibly wrong."""

import argparse
import collections
import logging
import sys

from support.sweep import LOST, RESULTS, SEEN, sweep


def main(share, seed):
    logging.disable(logging.WARNING)  # every damaged turn logs a line
    runs = sweep(share, seed)
    failed = [run for run in runs if run.result in (SEEN, LOST)]
    for run in failed:
        print(f"{run.result}, on {run.route}{', streamed' if run.stream else ''}: {run.output!r}")
    rows = collections.defaultdict(collections.Counter)
    for run in runs:
        rows[run.kind][run.result] += 1
    rows["All"] = collections.Counter(run.result for run in runs)
    print(f"| One wrong token in | Runs | {' | '.join(RESULTS)} |\n| --- |{' --: |' * (1 + len(RESULTS))}")
    for kind, counts in rows.items():
        print(f"| {kind} | {counts.total():,} | {' | '.join(f'{counts[result]:,}' for result in RESULTS)} |")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="of all the runs, from 0 to 1")
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(main(**vars(parser.parse_args())))
