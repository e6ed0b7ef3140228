"""The base class of captures, check results and recipes.

Each names its format and version, and pydantic checks the rest.
"""

from pathlib import Path
from typing import Any, ClassVar

import pydantic
from typing_extensions import Self

from .files import BadInput, read_json
from .terminal import clipped


class BadStoredFile(ValueError):
    def __init__(self, keys: tuple[int | str, ...], problem: str) -> None:
        super().__init__(problem)
        self.keys = keys  # the path of keys from the top of the file to the mistake


class StoredFile(pydantic.BaseModel):
    KIND: ClassVar[str]  # as in "not a capture"
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    @classmethod
    def from_json(cls, data: Any) -> Self:
        if not isinstance(data, dict) or data.get("format") != cls.FORMAT:
            raise BadStoredFile(("format",), f"not {cls.KIND}, whose `format` is {cls.FORMAT}")
        if "version" not in data:
            raise BadStoredFile(("version",), "version is missing")
        if (version := data["version"]) not in (cls.VERSION, str(cls.VERSION)):
            problem = f"version {version!r:.20} is not {cls.VERSION}. Upgrade trtllm-harmony-fix"
            raise BadStoredFile(("version",), problem)
        try:
            return cls.model_validate({key: data[key] for key in data if key not in ("format", "version")})
        except pydantic.ValidationError as error:
            mistake = error.errors()[0]
            place = ".".join(map(str, mistake["loc"])).removesuffix(".[key]")
            problem = mistake["msg"].removeprefix("Value error, ")
            raise BadStoredFile(mistake["loc"], clipped(f"{place}: {problem}" if place else problem, 200)) from error

    @classmethod
    def read(cls, path: Path) -> Self:
        """Loads and checks a JSON file. Raises BadInput."""
        line, data = read_json(path)
        try:
            return cls.from_json(data)
        except BadStoredFile as error:
            raise BadInput.at(path, line, str(error)) from error

    def to_json(self) -> dict[str, Any]:
        return {"format": self.FORMAT, "version": self.VERSION, **self.model_dump(by_alias=True)}
