"""The outline of a JSON Schema: a grammar of its types, keys and choices, which forbids no valid value.

We write the grammar ourselves, in xgrammar's EBNF. Its own reading of a schema forbids many sound values, and in 0.1.25
that includes -0.5 under any schema. Bounds, lengths and patterns are left to the check of the finished value.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

# Compile time grows with the characters in keys and choices. Past this many, the grammar constrains only types.
_ROOM = 5000
_COST_OF_A_KEY, _COST_OF_A_CONTAINER = 12, 12  # in characters, for the punctuation that each adds
_MOST_VISITS, _DEEPEST = 5000, 32  # limits on walking a schema, whose references can multiply its size
_SPACE = r"[ \t\n\r]*"
_COMMA, _COLON = f'{_SPACE} "," {_SPACE}', f'{_SPACE} ":" {_SPACE}'
_NULL, _BOOLEANS = '"null"', ('"true"', '"false"')
# An integer is any number, since 1.5e3 is one: a grammar that forbade its 5 would change the value.
_OF_TYPE = {
    **{name: (name,) for name in ("object", "array", "string", "number")},
    **{"integer": ("number",), "boolean": _BOOLEANS, "null": (_NULL,)},
}
_ANY = "any"
_NAME_FURTHER_KEYS = (
    *("patternProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    *("then", "else", "$dynamicRef", "$recursiveRef"),
)
_PLAIN_REFERENCE = re.compile(r"#(?:/(\$defs|definitions)/([^/~%]{1,200}))?")


def _enclosed(opening: str, item: str, closing: str) -> str:
    return f'"{opening}" {_SPACE} ("{closing}" | {item} ({_COMMA} {item})* {_SPACE} "{closing}")'


_JSON_RULES = {
    _ANY: " | ".join(["object", "array", "string", "number", *_BOOLEANS, _NULL]),
    "object": _enclosed("{", "member", "}"),
    "member": f"string {_COLON} any",
    "array": _enclosed("[", _ANY, "]"),
    "number": '"-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [+-]? [0-9]+)?',
    "string": r'"\"" characters',
    # The lookahead spares the engine from trying, at every step, tokens that run on past the closing quotation mark.
    "characters": rf'("\"" | [^"\\\x00-\x1f] characters | "\\" escape characters) (= {_SPACE} [,}}\]:])',
    "escape": r'["\\/bfnrt] | "u"' + " [0-9a-fA-F]" * 4,
}


def outline(schema: Mapping[str, Any], *, only_objects: bool = False) -> str:
    """An EBNF grammar for the schema's types, keys and choices.

    Keys may come in any order, except that a key which the schema does not name must follow the required keys.
    """
    return _Outliner(schema).grammar(only_objects)


class _Outliner:
    """Writes the outer containers first, so that a large schema loses its innermost detail."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._draft = root, str(root.get("$schema"))[:100]
        self._room, self._visits = _ROOM, 0
        self._rules = dict(_JSON_RULES)
        self._names: dict[tuple[str, int], str] = {}  # the name of each container's rule, by type and the schema's id()
        self._unwritten: deque[tuple[str, str, Mapping[str, Any]]] = deque()

    def grammar(self, only_objects: bool) -> str:
        forms = [_ANY] if "draft-03" in self._draft else self._forms(self._root)  # draft 3's keywords differ
        if only_objects:
            forms = ["object" if form == _ANY else form for form in forms]
            forms = [form for form in forms if form.startswith("object")] or ["object"]
        while self._unwritten:
            name, kind, schema = self._unwritten.popleft()
            self._rules[name] = self._object(name, schema) if kind == "object" else self._array(schema)
        return "".join(f"{name} ::= {body}\n" for name, body in ({"root": _either(forms)} | self._rules).items())

    def _forms(self, schema: Any, depth: int = 0) -> list[str]:
        """The alternatives for a value. Where several keywords must all hold, any one of them is a safe outline."""
        self._visits += 1
        if not isinstance(schema, Mapping) or depth > _DEEPEST or self._visits > _MOST_VISITS:
            return [_ANY]
        if schema is not self._root and any(key in schema for key in ("$id", "id", "$schema")):
            return [_ANY]  # a subschema with its own id or draft may give references and keywords other meanings
        types = _types(schema)
        if _has_several_sources_of_keys(schema):
            forms = [form for name in types for form in _OF_TYPE[name]] if types and "$ref" not in schema else [_ANY]
        elif "$ref" in schema:  # older drafts ignore the keywords beside it
            forms = self._forms(self._target(schema["$ref"]), depth + 1)
        elif (
            values := [schema["const"]]
            if "const" in schema and "draft-04" not in self._draft
            else _list(schema, "enum")
        ):
            forms = self._choices(values) + [_NULL] * ("null" in types)
        elif types or "properties" in schema:
            forms = [form for name in types or _OF_TYPE for form in self._of_type(name, schema)]
        else:
            options = _list(schema, "anyOf") or _list(schema, "oneOf") or _list(schema, "allOf")
            forms = [form for option in options[:_MOST_VISITS] for form in self._forms(option, depth + 1)]
            forms = forms if 0 < len(options) <= _MOST_VISITS else [_ANY]
        return [_ANY] if _ANY in forms else list(dict.fromkeys(forms + [_NULL] * bool(schema.get("nullable"))))

    def _target(self, reference: Any) -> Any:
        if not (found := _PLAIN_REFERENCE.fullmatch(str(reference))):
            return None
        return _map(self._root, found[1]).get(found[2]) if found[1] else self._root

    def _choices(self, values: list[Any]) -> list[str]:
        """The alternatives for an `enum` or a `const`.

        Strings, booleans and null are spelt out. A number, an array or an object can be written in too many ways, so
        only its type is constrained.
        """
        self._visits += len(values)
        texts = [value for value in values if isinstance(value, str)]
        literals = self._literals(texts, 0)
        forms = ["string"] if literals is None else list(literals.values())
        for value in values:
            if value is None or isinstance(value, bool):
                forms.append(f'"{json.dumps(value)}"')
            elif isinstance(value, int | float):
                forms.append("number")
            elif not isinstance(value, str):
                forms.append("array" if isinstance(value, list) else "object")
        return forms

    def _of_type(self, kind: str, schema: Mapping[str, Any]) -> Iterable[str]:
        details = {"object": ("required", "additionalProperties"), "array": ("items",)}.get(kind, ())
        if not any(key in schema for key in details):
            return _OF_TYPE[kind]
        if (key := (kind, id(schema))) not in self._names:
            if not self._spend(_COST_OF_A_CONTAINER):
                return [kind]
            self._names[key] = f"{kind}_{len(self._names)}"
            self._unwritten.append((self._names[key], kind, schema))
        return [self._names[key]]

    def _array(self, schema: Mapping[str, Any]) -> str:
        item = _ANY if "prefixItems" in schema else self._value(schema["items"])
        return "array" if item == _ANY else _enclosed("[", item, "]")

    def _object(self, name: str, schema: Mapping[str, Any]) -> str:
        """The rule for an object. It counts the required keys, and does not list them, so that their order is free."""
        properties, rest = _map(schema, "properties"), schema.get("additionalProperties")
        required = dict.fromkeys(key for key in _list(schema, "required") if isinstance(key, str))
        is_closed = rest is False
        if not (required or is_closed):
            value = _ANY if properties else self._value(rest)
            return "object" if value == _ANY else _enclosed("{", self._rule(name, f"string {_COLON} {value}"), "}")
        if (
            keys := self._literals([*required, *(key for key in properties if key not in required)], _COST_OF_A_KEY)
        ) is None:
            return "object"
        members = {key: f"{literal} {_COLON} {self._value(properties.get(key))}" for key, literal in keys.items()}
        optional = [member for key, member in members.items() if key not in required]
        extra = optional and self._rule(name, " | ".join(optional))
        if not required:
            return _enclosed("{", extra, "}") if extra else f'"{{" {_SPACE} "}}"'
        step = f"{name}_required"  # one required key, after any optional ones
        self._rules[step] = " | ".join(
            [members[key] for key in required] + ([f"{extra} {_COMMA} {step}"] if extra else [])
        )
        last = extra if is_closed else "member"
        tail = f"({_COMMA} {last})*" if last else ""
        return f'"{{" {_SPACE} {f" {_COMMA} ".join([step] * len(required))} {tail} {_SPACE} "}}"'

    def _value(self, schema: Any) -> str:
        forms = self._forms(schema)
        return forms[0] if len(forms) == 1 and forms[0].isidentifier() else self._rule("value", _either(forms))

    def _rule(self, prefix: str, body: str) -> str:
        self._rules[name := f"{prefix}_rule_{len(self._rules)}"] = body
        return name

    def _literals(self, texts: list[str], overhead: int) -> dict[str, str] | None:
        """Map each string to a rule for its usual JSON spellings. None if they would make the grammar too large."""
        if sum(map(len, texts)) + len(texts) > self._room:
            return None
        spellings = {text: _spellings(text) for text in texts}
        if not self._spend(sum(len("".join(spelt).encode()) + overhead for spelt in spellings.values())):
            return None
        return {text: _either(map(_quoted, spelt)) for text, spelt in spellings.items()}

    def _spend(self, cost: int) -> bool:
        if is_affordable := cost <= self._room:
            self._room -= cost
        return is_affordable


def _has_several_sources_of_keys(schema: Mapping[str, Any]) -> bool:
    """Whether the object's keys may come from several keywords, such as `properties` and `allOf`.

    An outline of just one would treat the others' keys as unnamed, and wrongly force them after the required keys.
    """
    sources = sum(key in schema for key in ("$ref", "anyOf", "oneOf")) + len(_list(schema, "allOf"))
    sources += "properties" in schema or "required" in schema
    return sources > 1 or any(key in schema for key in _NAME_FURTHER_KEYS)


def _spellings(text: str) -> list[str]:
    escaped = json.dumps(text)
    plain = json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()  # half a surrogate pair
    return list(dict.fromkeys([plain, escaped, escaped.replace("/", r"\/")]))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(forms: Iterable[str]) -> str:
    return f"({' | '.join(forms)})"


def _types(schema: Mapping[str, Any]) -> list[str]:
    """The type names that the schema states. Empty unless all of them are JSON types."""
    names = _list(schema, "type") or [schema.get("type")]
    are_known = len(names) <= len(_OF_TYPE) and all(isinstance(name, str) and name in _OF_TYPE for name in names)
    return names if are_known else []


def _list(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _map(schema: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    return value if isinstance(value := schema.get(keyword), Mapping) else {}
