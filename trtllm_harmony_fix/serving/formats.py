"""Refuses a request whose format or tools the turn would have to enforce, but could not."""

from ..api.errors import BadRequest
from ..api.request import Request
from ..turn.schemas import SchemaChecker
from .backend import Job


async def check_formats(request: Request, job: Job, checker: SchemaChecker) -> None:
    if (wanted := job.options.answer_format) and (defect := (await checker.defects([wanted.schema]))[0]):
        raise BadRequest(request.format_field, f"has an unusable schema. {defect}")
    strict = [tool for tool in job.options.tools.tools.values() if tool.strict]
    for tool, defect in zip(strict, await checker.defects([tool.parameters for tool in strict]), strict=True):
        if defect:
            raise BadRequest("tools", f"has an unusable schema for {tool.name!r}. {defect}")
