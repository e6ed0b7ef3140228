"""Refuses a request whose format or tools could not be enforced, or whose grammar would hold up the engine.

Under Eagle3 the engine drops a grammar's errors, and then writes freely or under the last request's grammar.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..api.body import compact
from ..api.errors import BadRequest, unsupported
from ..api.limits import MAX_GRAMMAR_CHARACTERS, MAX_GRAMMAR_SECONDS, too_large
from ..api.request import Request
from ..turn.schema_tags import at_the_answer
from ..turn.schemas import CannotJudge, GrammarChecker, SchemaChecker
from .backend import Job

Format = Mapping[str, Any]


async def check_formats(request: Request, job: Job, checker: SchemaChecker) -> None:
    if (wanted := job.options.answer_format) and (defect := (await checker.defects([wanted.schema]))[0]):
        raise BadRequest(request.format_field, f"has an unusable schema. {defect}")
    strict = [tool for tool in job.options.tools.tools.values() if tool.strict]
    for tool, defect in zip(strict, await checker.defects([tool.parameters for tool in strict]), strict=True):
        if defect:
            raise BadRequest("tools", f"has an unusable schema for {tool.name!r}. {defect}")
    if request.grammar and job.options.has_grammar:
        await check_grammar(request.format_field, _as_sent(request.grammar), "xgrammar", checker.grammars)


async def check_grammar(field: str, given: Format, backend: str, checker: GrammarChecker) -> None:
    if len(compact(given)) > MAX_GRAMMAR_CHARACTERS:
        raise too_large(field, f"has a grammar of more than {MAX_GRAMMAR_CHARACTERS} characters.")
    try:
        defect = await checker.defect(given, backend, MAX_GRAMMAR_SECONDS)
    except CannotJudge as error:
        raise unsupported(field, f"has a grammar that could not be checked, so it is not used. {error}") from error
    if defect:
        raise BadRequest(field, f"has a grammar that the engine cannot use. {defect}")


def grammars_for_upstream(body: Mapping[str, Any]) -> Iterator[tuple[str, Format]]:
    """The grammars that upstream's own routes would give the engine for this body, each with its field's name."""
    text = body.get("text")
    for field, given in (
        ("response_format", body.get("response_format")),
        ("text.format", text.get("format") if isinstance(text, dict) else None),
    ):
        if not isinstance(given, dict):
            continue
        if (kind := given.get("type")) in ("regex", "ebnf", "structural_tag"):
            key = "format" if kind == "structural_tag" else kind
            yield field, {"type": kind, key: given.get(key)}
        elif kind in ("json", "json_schema"):
            # Some releases take `json_schema` for the schema itself, and others look inside it.
            wrapper = given.get("json_schema")
            schemas = [given.get("schema"), wrapper, wrapper.get("schema") if isinstance(wrapper, dict) else None]
            yield from ((field, {"type": "json", "schema": schema}) for schema in schemas if isinstance(schema, dict))


def _as_sent(given: Format) -> Format:
    """The grammar as our routes send it to the engine. A regex or an EBNF grammar is wrapped to begin at the answer."""
    if given["type"] == "structural_tag":
        return given
    if given["type"] == "regex":
        content = {"type": "regex", "pattern": given.get("regex")}
    else:
        content = {"type": "grammar", "grammar": given.get("ebnf")}
    return {"type": "structural_tag", "format": at_the_answer(content)}
