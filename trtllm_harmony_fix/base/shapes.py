"""What a hook needs of TensorRT-LLM, checked on its live objects or on its source.

A need reads `[async ]module:Owner.name(parameter, ...)`, with the module named from inside `tensorrt_llm`.
Alternatives are joined by ` | `.
"""

import ast
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from . import installed


class Shape(NamedTuple):
    parameters: Collection[str] | None  # None where they cannot be seen
    is_async: bool = False


Lookup = Callable[[str, Sequence[str]], Shape | None]


def misfit(needs: Iterable[str], lookup: Lookup) -> str | None:
    """The first need that is not met, in words."""
    for need in needs:
        problems = [_problem(alternative, lookup) for alternative in need.split(" | ")]
        if all(problems):
            return problems[0]
    return None


def _problem(need: str, lookup: Lookup) -> str | None:
    module, _, rest = need.removeprefix("async ").partition(":")
    name, is_function, parameters = rest.removesuffix(")").partition("(")
    if (shape := lookup(module, name.split("."))) is None:
        return f"{name} is missing from tensorrt_llm.{module}"
    if not is_function or shape.parameters is None:
        return None
    if missing := [wanted for wanted in parameters.split(", ") if wanted and wanted not in shape.parameters]:
        return f"{name} takes no {', '.join(missing)}"
    return None if shape.is_async == need.startswith("async ") else f"{name} is {'' if shape.is_async else 'not '}async"


def in_source(module: str, path: Sequence[str]) -> Shape | None:
    scope: ast.AST | None = installed.module_tree(module)
    for name in path:
        if isinstance(scope, ast.alias):
            break  # imported from elsewhere
        scope = scope and _definition(scope, name)
    if isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
        parameters = [argument.arg for argument in (*scope.args.args, *scope.args.kwonlyargs)]
        return Shape(parameters, isinstance(scope, ast.AsyncFunctionDef))
    return Shape(None) if scope else None


def _definition(scope: ast.AST, name: str) -> ast.AST | None:
    for node in getattr(scope, "body", ()):
        if getattr(node, "name", None) == name:
            return node  # type: ignore[no-any-return]
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return alias
    return None
