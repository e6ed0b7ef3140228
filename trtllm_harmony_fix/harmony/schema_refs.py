"""Resolves `$ref` and `allOf` for tool_text.py, and gives a type name to each schema that cannot be inlined."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

_MAX_DEPTH = 128  # levels of JSON, which is as deep as openai-harmony reads
_MAX_POINTER = 64  # steps
_LONGEST_REFERENCE = 2048  # characters
_MOST_WORK = 32 << 20  # in characters; real tools that fill the whole context cost a quarter to a half of this
_PER_SCHEMA, _PER_MEMBER = 400, 40  # the cost of a schema and of a member, where writing one character costs 1
_PER_MERGE = 4  # merging a member costs as much as printing this many members
_GROWTH, _ALLOWANCE = 3, 8000  # references may add this many times the schema's size, and this many characters
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_TO_FOLLOW = frozenset({*_REFERENCES, "allOf"})
_OUTERMOST_WINS = frozenset({"title", "default", "examples", "$defs", "definitions", "$id", "$schema"})


class TooLarge(Exception):
    """Writing the references out in place would multiply the schema."""


class TooMuchWork(Exception):
    """A request's tools would take far longer to print than any that fit the context."""


class Work:
    """Counts the cost of printing a request's tools, and raises TooMuchWork past a limit.

    Nesting multiplies the cost, so the size of the schemas alone does not predict it.
    """

    def __init__(self, most: float = _MOST_WORK) -> None:
        self._done, self._most = 0, most

    def add(self, characters: int = 0, *, members: int = 0) -> None:
        self._done += characters + _PER_MEMBER * members
        if self._done > self._most:
            raise TooMuchWork


class SchemaPath(NamedTuple):
    """The path from the root to a subschema: its depth, and the references that were followed."""

    depth: int = 0
    followed: tuple[int, ...] = ()  # the id of each reference's target

    def deeper(self) -> "SchemaPath":
        return SchemaPath(self.depth + 1, self.followed)


class References:
    def __init__(self, root: Any, hops: int, work: Work) -> None:
        """`hops` is how deeply references are inlined within one another. Deeper ones become named types."""
        self._root = root
        self._hops = hops
        self._work = work
        self._added_size = 0
        self._names: dict[int, str] = {}
        self._taken_names = {"any", "never", "null", "string", "number", "boolean", "object", "array", "Array"}
        self._named_schemas: list[Schema] = []

    def flatten(self, schema: Any, path: SchemaPath) -> tuple[Schema, SchemaPath]:
        """Merge the schema with its references and its `allOf` parts, and return it with its path.

        In the result, `$ref` is the name of a type, and `allOf` lists the parts that could not be merged.
        """
        self._work.add(_PER_SCHEMA + (_PER_MEMBER * len(schema) if isinstance(schema, dict) else 0))
        if not isinstance(schema, dict):
            return ({"$ref": "never"} if schema is False else {}), path
        if path.depth and not self._hops and id(schema) in self._targets:
            return {"$ref": self._name(schema, self._targets[id(schema)])}, path
        if path.depth > _MAX_DEPTH:
            return {"$ref": self._name(schema, "Part")}, path
        path = path.deeper()
        if _TO_FOLLOW.isdisjoint(schema):
            return schema, path
        parts = [({key: value for key, value in schema.items() if key not in _TO_FOLLOW}, path)]
        parts += [self._follow(schema[key], path) for key in _REFERENCES if isinstance(schema.get(key), str)]
        if isinstance(schema.get("allOf"), list):
            parts += [self.flatten(part, path) for part in schema["allOf"]]
        followed = tuple({target for _, part_path in parts for target in part_path.followed})[: self._hops]
        merged = _merge([part for part, _ in parts])
        members = sum(len(value) for value in merged.values() if isinstance(value, dict | list))
        self._work.add(len(str(merged.get("description", ""))), members=_PER_MERGE * (len(merged) + members))
        return merged, SchemaPath(path.depth, followed)

    def definitions(self) -> Iterator[tuple[str, Schema, SchemaPath]]:
        """Yield each named type once. Printing one type can name more, and those are yielded too."""
        self._hops = 0
        for schema in self._named_schemas:
            yield self._names[id(schema)], *self.flatten(schema, SchemaPath())

    def _follow(self, reference: str, path: SchemaPath) -> tuple[Schema, SchemaPath]:
        target = self._target(reference)
        if target is None:
            return {"description": f"$ref: {reference}"}, path
        if not isinstance(target, dict):
            return self.flatten(target, path)
        if target is self._root or id(target) in path.followed or len(path.followed) >= self._hops:
            return {"$ref": self._name(target, reference)}, path
        self._added_size += (size := _size(target))
        self._work.add(size)
        if self._added_size > _ALLOWANCE and self._added_size > _ALLOWANCE + _GROWTH * self._root_size:
            raise TooLarge
        return self.flatten(target, SchemaPath(path.depth, (*path.followed, id(target))))

    def _target(self, reference: str) -> Any:
        if len(reference) > _LONGEST_REFERENCE:
            return None
        self._work.add(members=reference.count("%") + reference.count("/"))
        address, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._labelled.get("#" + fragment)
        node = self._labelled.get(address) if address else self._root
        steps = unquote(fragment).split("/")[1:]
        for step in steps:
            if isinstance(node, list) and step.isdecimal() and len(step) < 10 and int(step) < len(node):
                node = node[int(step)]
            else:
                node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node if len(steps) <= _MAX_POINTER else None

    def _name(self, schema: Schema, reference: str) -> str:
        if id(schema) not in self._names:
            name = re.sub(r"\W+", "_", unquote(reference).rpartition("/")[2]).strip("_")[:40] or "Arguments"
            name = name if name.isidentifier() else f"Type{name}"
            while name in self._taken_names:
                name += f"_{len(self._named_schemas)}"
            self._taken_names.add(name)
            self._names[id(schema)] = name
            self._named_schemas.append(schema)
        return self._names[id(schema)]

    @functools.cached_property
    def _root_size(self) -> int:
        return _size(self._root)

    @functools.cached_property
    def _labelled(self) -> dict[str, Schema]:
        """Subschemas by their id, or by `#` and their anchor."""
        labels = {"$id": "", "$anchor": "#", "$dynamicAnchor": "#"}
        return {labels[key] + node[key]: node for node, key in _objects_with(self._root, tuple(labels))}

    @functools.cached_property
    def _targets(self) -> dict[int, str]:
        """Maps the `id()` of each subschema that is referred to, to a reference that points at it."""
        return {id(self._target(node[key])): node[key] for node, key in _objects_with(self._root, _REFERENCES)}


def _merge(parts: list[Schema]) -> Schema:
    merged: Schema = {}
    properties: dict[str, list[Any]] = {}
    required, descriptions, conflicts = [], [], []
    for part in parts:
        for key, value in part.items():
            if key == "properties" and isinstance(value, dict):
                merged[key] = {}
                for name, schema in value.items():
                    properties.setdefault(name, []).append(schema)
            elif key == "required" and isinstance(value, list):
                required += value
            elif key == "description" and value and isinstance(value, str):
                descriptions.append(value)
            elif key == "allOf":
                conflicts += value
            elif key not in merged:
                merged[key] = value
            elif key == "$ref":
                descriptions.append(f"also: {value}")
            elif key not in _OUTERMOST_WINS and (isinstance(value, dict | list) or value != merged[key]):
                conflicts.append({key: value})
    joined = {
        "properties": {name: each[0] if len(each) == 1 else {"allOf": each} for name, each in properties.items()},
        "required": required,
        "description": "\n".join(dict.fromkeys(descriptions)),
        "allOf": conflicts,
    }
    return merged | {key: value for key, value in joined.items() if value}


def _size(value: Any) -> int:
    try:
        return len(repr(value))
    except (RecursionError, ValueError) as error:
        raise TooLarge from error


def _objects_with(root: Any, keys: tuple[str, ...]) -> Iterator[tuple[Schema, str]]:
    """Every object in `root` that has a string under one of the keys."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield from ((node, key) for key in keys if isinstance(node.get(key), str))
            pending += node.values()
        elif isinstance(node, list):
            pending += node
