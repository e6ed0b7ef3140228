"""What we give upstream's renderer for a response format and for a tool."""

import json
from typing import Any

from ...api.options import Fields
from ...api.responses_items import FREE_FORM_PARAMETER
from ...turn.rules import JsonFormat


def format_instructions(answer_format: JsonFormat) -> str:
    """The developer message's section that gpt-oss was trained on. Upstream shows only the grammar the schema."""
    description = "".join(f"// {line}\n" for line in answer_format.description.splitlines())
    schema = json.dumps(answer_format.schema, ensure_ascii=False, separators=(",", ":"))
    return f"# Response Formats\n\n## {answer_format.name or 'response'}\n\n{description}{schema}"


def renderable_function(function: Fields) -> dict[str, Any]:
    description = function.get("description") or ""  # the renderer fails on None
    return {"name": function["name"], "description": description, "parameters": function.get("parameters")}


def free_form_as_function(tool: Fields) -> dict[str, Any]:
    described = {"type": "string"}
    if isinstance(grammar := tool.get("format"), dict) and grammar.get("definition"):
        described["description"] = f"Text in this grammar: {json.dumps(grammar['definition'], ensure_ascii=False)}"
    parameters = {"type": "object", "properties": {FREE_FORM_PARAMETER: described}, "required": [FREE_FORM_PARAMETER]}
    return renderable_function({**tool, "parameters": parameters})
