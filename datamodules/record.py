"""The base of everything that is read from JSON or YAML: typed, frozen, and strict about its keys."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from datamodules.documents import decode_text
from datamodules.errors import InputError, suggest

IF_SET: Any = Field(None, exclude_if=lambda value: value is None)
"""The default of a field that is written only if it has a value, so that records without it keep their digests."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, data: object, source: object) -> Self:
        """Validates JSON bytes or plain data, naming `source` and each wrong field."""
        try:
            if isinstance(data, bytes):
                return cls.model_validate_json(decode_text(data, source))
            return cls.model_validate(data)
        except ValidationError as error:
            problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors()[:10])
            raise InputError(f"{source} is not valid:{problems}") from None

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def _explain(problem: Mapping[str, Any]) -> str:
    place = ".".join(map(str, problem["loc"])) or "top level"
    if problem["type"] == "extra_forbidden":
        keys = {key for record in Record.__subclasses__() for key in record.model_fields}
        return f"{place}: unknown key.{suggest(str(problem['loc'][-1]), keys)}"
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        return f"{place}: must be text, and reads as {problem['input']}. Put it in quotes."
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}"
