"""Finds the things in names.py by their shape, never by a version: on live objects, or else in the source."""

import ast
import functools
import importlib
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from ..base import installed
from .names import PLACES


class DoesNotFit(Exception):
    """This TensorRT-LLM lacks something that we need."""


class _Place(NamedTuple):
    module: str
    path: list[str]
    parameters: list[str]

    @classmethod
    def read(cls, text: str) -> "_Place":
        module, _, rest = text.rpartition(":")
        path, _, parameters = rest.removesuffix(")").partition("(")
        return cls(module, path.split("."), parameters.split(", ") if parameters else [])

    def missing(self, cause: object = None) -> DoesNotFit:
        where = f"tensorrt_llm.{self.module}" if self.module else "OpenAIServer"
        return DoesNotFit(f"{'.'.join(self.path)} is missing from {where}" + (f" ({cause})" if cause else ""))

    def require_parameters(self, taken: Collection[str]) -> None:
        if lacking := [name for name in self.parameters if name not in taken]:
            raise DoesNotFit(f"{'.'.join(self.path)} takes no {', '.join(lacking)}")


def locate(name: str, server: object = None) -> tuple[Any, str]:
    """The object that holds it, and the attribute."""
    return _at_first_place(name, functools.partial(_locate, server))  # type: ignore[no-any-return]


def find(name: str, server: object = None) -> Any:
    return getattr(*locate(name, server))


def find_in_source(name: str) -> None:
    """For checks that must not import TensorRT-LLM."""
    _at_first_place(name, _find_in_source)


def misfit(names: Iterable[str], lookup: Callable[[str], object] = locate) -> str | None:
    """What is wrong with the first that does not fit."""
    try:
        for name in names:
            lookup(name)
    except DoesNotFit as problem:
        return str(problem)
    return None


class Upstream:
    """Each of PLACES is an attribute, which is None if this release has no such thing."""

    def __init__(self, server: object = None) -> None:
        self._server = server

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := None if self.misfit(name) else find(name, self._server))
        return found

    def misfit(self, *names: str) -> str | None:
        return misfit(names, lambda name: locate(name, self._server))


def _at_first_place(name: str, look: Callable[[_Place], Any]) -> Any:
    problems = []
    for place in PLACES[name]:
        try:
            return look(_Place.read(place))
        except DoesNotFit as problem:
            problems.append(problem)
    raise problems[0]


def _locate(server: object, place: _Place) -> tuple[Any, str]:
    try:
        start = importlib.import_module(f"tensorrt_llm.{place.module}") if place.module else server
    except ImportError as error:
        raise place.missing(error) from error
    holder = functools.reduce(lambda outer, name: getattr(outer, name, None), place.path[:-1], start)
    if (found := getattr(holder, place.path[-1], None)) is None:
        raise place.missing()
    if inspect.isfunction(found):
        place.require_parameters(inspect.signature(found).parameters)
    return holder, place.path[-1]


def _find_in_source(place: _Place) -> None:
    scope: ast.AST | None = installed.module_tree(place.module)
    for name in place.path:
        if isinstance(scope, ast.alias):
            return  # imported from elsewhere
        scope = scope and _definition(scope, name)
    if scope is None:
        raise place.missing()
    if isinstance(scope, ast.FunctionDef):
        place.require_parameters([argument.arg for argument in (*scope.args.args, *scope.args.kwonlyargs)])


def _definition(scope: ast.AST, name: str) -> ast.AST | None:
    for node in getattr(scope, "body", ()):
        if getattr(node, "name", None) == name:
            return node  # type: ignore[no-any-return]
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return alias
    return None
