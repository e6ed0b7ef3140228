"""The helper process that compiles a client's grammar as the engine would, to check that it compiles in time."""

import functools
import gc
import importlib.util
import json
import os
import pickle
import resource
import signal
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import psutil

from .schema_helper import answer_questions
from .schema_xgrammar import import_xgrammar, new_compiler

_MEMORY = 2**30  # bytes that compiling one grammar may use
Compile = Callable[[Mapping[str, Any]], None]


def main() -> None:
    answer_questions(_reply)


def _reply(pickled_format: bytes, backend: str, seconds: float) -> str | Exception | None:
    """Why a `response_format` does not compile, or None if it does.

    It is compiled in a fork, so that this helper need not restart after a crash or a timeout.
    """
    if not importlib.util.find_spec(backend):
        return None  # no engine here can use the grammar either
    try:
        compile_ = _compiler(backend)
    except Exception as error:
        return RuntimeError(f"{backend} could not be loaded: {error!r}")
    reading, writing = os.pipe()
    if not (child := os.fork()):
        _compile_and_exit(compile_, pickled_format, seconds, writing)
    os.close(writing)
    with open(reading, errors="replace") as pipe:
        problem = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGPROF:
        return (
            f"It takes more than {seconds:g} s of processor time to compile, and other requests would wait for that. "
            "Counted repeats and length limits, such as {1,200}, are the usual cause."
        )
    return f"It ends {backend} with status {status}." if status else problem or None


def _compile_and_exit(compile_: Compile, pickled_format: bytes, seconds: float, pipe: int) -> NoReturn:
    status = 1
    try:
        if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for stream in (1, 2):  # the backend's warnings quote the client's text
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF has no handler, so it ends the process
        try:
            compile_(pickle.loads(pickled_format))
        except Exception as error:
            os.write(pipe, (str(error).strip()[:1000] or repr(error)).encode(errors="replace"))
        status = 0
    finally:
        os._exit(status)


@functools.cache
def _compiler(backend: str) -> Compile:
    if backend == "llguidance":
        return functools.partial(_with_llguidance, importlib.import_module(backend).LLMatcher)
    compile_ = functools.partial(_with_xgrammar, import_xgrammar(), new_compiler())
    gc.freeze()  # a full garbage collection would use up a grammar's time limit
    return compile_


def _with_xgrammar(xgrammar: Any, compiler: Any, given: Mapping[str, Any]) -> None:
    if (kind := given["type"]) == "structural_tag":
        compiler.compile_structural_tag(xgrammar.StructuralTag(format=given.get("format")))
    elif kind == "json":
        compiler.compile_json_schema(json.dumps(given["schema"]))
    elif kind == "regex":
        compiler.compile_regex(given["regex"])
    else:
        compiler.compile_grammar(xgrammar.Grammar.from_ebnf(given["ebnf"]))


def _with_llguidance(matcher: Any, given: Mapping[str, Any]) -> None:
    if (kind := given["type"]) == "structural_tag":
        raise ValueError("llguidance takes no structural tags.")
    if kind == "json":
        grammar = matcher.grammar_from_json_schema(json.dumps(given["schema"]))
    else:
        grammar = (matcher.grammar_from_regex if kind == "regex" else matcher.grammar_from_lark)(given[kind])
    if problem := matcher.validate_grammar(grammar):
        raise ValueError(problem)
