"""Finds the things in names.py on the live objects, by their shape and never by a version."""

import functools
import importlib
import inspect
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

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
    """The object that holds the entry `name` of PLACES, and the attribute's name there. Raises DoesNotFit."""
    problems = []
    for place in PLACES[name]:
        try:
            return _locate(server, _Place.read(place))
        except DoesNotFit as problem:
            problems.append(problem)
    raise problems[0]


def find(name: str, server: object = None) -> Any:
    return getattr(*locate(name, server))


def incompatibility(names: Iterable[str], server: object = None) -> str | None:
    """Why the first of `names` that does not fit this TensorRT-LLM cannot be used. None if all of them fit."""
    try:
        for name in names:
            locate(name, server)
    except DoesNotFit as problem:
        return str(problem)
    return None


class Upstream:
    """Each of PLACES is an attribute, which is None if this release has no such thing."""

    def __init__(self, server: object = None) -> None:
        self._server = server

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := None if self.incompatibility(name) else find(name, self._server))
        return found

    def incompatibility(self, *names: str) -> str | None:
        return incompatibility(names, self._server)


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
