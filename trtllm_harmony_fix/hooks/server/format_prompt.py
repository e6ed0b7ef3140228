"""Shows the model the format that its answer must have. Upstream gives it only to the grammar."""

import json

from ...turn.rules import JsonFormat


def format_instructions(answer_format: JsonFormat) -> str:
    """The section of the developer message that gpt-oss was trained on."""
    description = "".join(f"// {line}\n" for line in answer_format.description.splitlines())
    schema = json.dumps(answer_format.schema, ensure_ascii=False, separators=(",", ":"))
    return f"# Response Formats\n\n## {answer_format.name or 'response'}\n\n{description}{schema}"
