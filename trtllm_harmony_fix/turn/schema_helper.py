"""The helper process of schemas.py: one question in, one reply out, until its input closes."""

import ctypes
import gc
import pickle
import resource
import signal
import sys
from collections.abc import Callable

from .schema_defects import defect
from .schema_violations import violation

_GRACE = 0.2  # extra seconds before a kill, for C code that cannot be interrupted, such as compiling a pattern
_MEMORY = 2**30
_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    signal.signal(signal.SIGVTALRM, _interrupt)
    gc.freeze()  # a full garbage collection would use up a quick check's time limit
    answer_questions(_reply)


def answer_questions(reply: Callable[..., str | Exception | None]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # die with the server, even if busy or stopped
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        sys.stdout.buffer.write(pickle.dumps(reply(*pickle.load(sys.stdin.buffer))))
        sys.stdout.buffer.flush()


def _reply(pickled_schema: bytes, text: str | None, seconds: float) -> str | Exception | None:
    """How `text` violates the schema or, if `text` is None, why the schema is unusable.

    Returns None if all is well, and an exception if the check reached no verdict.
    """
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds + _GRACE)  # SIGPROF has no handler, so it ends the process
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            schema = pickle.loads(pickled_schema)
            return defect(schema) if text is None else violation(schema, text)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
    except TimeoutError as error:
        return error
    except Exception as error:
        return RuntimeError(f"The check raised {type(error).__name__}.")  # the error's message could quote the value


def _interrupt(*_: object) -> None:
    raise TimeoutError("The check ran out of time.")
