"""The helper process of schemas.py: one question in, one verdict out, until its input closes."""

import pickle
import resource
import signal
import sys

from .schema_check import CannotJudge, Check
from .schema_patterns import search

_GRACE = 0.3  # seconds past its time, after which a check that has not stopped itself ends the process
_MEMORY = 2**30


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        packed, text, seconds = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds + _GRACE)
        reply: str | CannotJudge | None
        try:
            reply = Check(seconds, search).run(pickle.loads(packed), text)
        except CannotJudge as error:
            reply = error
        sys.stdout.buffer.write(pickle.dumps(reply))
        sys.stdout.buffer.flush()
