"""Reads the installed TensorRT-LLM's source. Importing it takes many seconds, and fails with no GPU driver."""

import ast
import functools
import importlib.machinery
import re
import sys
from pathlib import Path

from packaging.version import InvalidVersion, Version


def package_folder() -> Path | None:
    spec = importlib.machinery.PathFinder.find_spec("tensorrt_llm")
    return Path(spec.origin).parent if spec and spec.origin else None


def module_file(module: str) -> Path | None:
    """`module` is named from inside the package, as in `serve.openai_server`."""
    if not (folder := package_folder()):
        return None
    path = folder.joinpath(*module.split("."))
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


def module_tree(module: str) -> ast.Module | None:
    return _parse(file) if (file := module_file(module)) else None


def trees_under(module: str) -> list[ast.Module]:
    """A module's source, or that of all the modules of a package."""
    parent = sys.modules.get(f"tensorrt_llm.{module}".rpartition(".")[0])
    spec = parent and importlib.machinery.PathFinder.find_spec(module.rpartition(".")[2], parent.__path__)
    file = Path(spec.origin) if spec and spec.origin else module_file(module)
    files = [] if file is None else sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    return list(filter(None, map(_parse.__wrapped__, files)))  # they are large, so they are not cached


def is_at_least(release: str) -> bool:
    """False if its version cannot be read."""
    try:
        return Version(version() or "") >= Version(release)
    except InvalidVersion:
        return False


def version() -> str | None:
    file = module_file("version")
    found = file and re.search(r"""__version__ = ["'](.+?)["']""", file.read_text(errors="replace"))
    return found[1] if found else None


def option_names() -> set[str] | None:
    """Every key of the LLM-API options, at any depth, aliases included. None if they cannot be read."""
    if not (tree := module_tree("llmapi.llm_args")):
        return None
    names = set()
    for statement in (s for node in tree.body if isinstance(node, ast.ClassDef) for s in node.body):
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            names.add(statement.target.id)
            aliases = [n for n in ast.walk(statement) if isinstance(n, ast.keyword) and "alias" in (n.arg or "")]
            names.update(str(n.value) for alias in aliases for n in ast.walk(alias) if isinstance(n, ast.Constant))
    return names


@functools.cache
def _parse(file: Path) -> ast.Module | None:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
