"""Turns `response_format` and the `guided_*` fields into the option `structured_outputs`."""

from typing import Any, Literal

from pydantic import Field

from ...sampling.errors import InvalidRequestError
from .base import WireModel
from .sampling_fields import option_field

Schema = dict[str, Any] | str | bool


class JsonSchemaFormat(WireModel):
    schema_: Schema | None = Field(None, alias="schema", description="Any object, if left out.")
    name: str | None = Field(None, description="A label; the model does not see it.")
    description: str | None = Field(None, description="A label; the model does not see it.")
    strict: bool | None = Field(None, description="The schema is enforced either way.")


class ResponseFormat(WireModel):
    type: Literal["text", "json_object", "json_schema", "regex_schema", "structural_tag"] = Field(
        description="The kind of output."
    )
    json_schema: JsonSchemaFormat | None = Field(None, description="For json_schema.")
    regex_schema: str | None = Field(None, description="For regex_schema.")
    format: dict[str, Any] | None = Field(None, description="For structural_tag.")
    structures: list[dict[str, Any]] | None = Field(None, description="For the older tags.")
    triggers: list[str] | None = Field(None, description="For the older tags.")

    def constraint(self) -> dict[str, Any]:
        given = self.model_dump(exclude_none=True, exclude={"type"})
        belonging = _TAG_KEYS if self.type == "structural_tag" else {self.type}
        # A schema in the wrong place must not pass for no schema.
        for key in (
            given.keys()
            & (_TAG_KEYS | {"schema", "json_schema", "regex_schema", "regex"}) - belonging
        ):
            raise _refusal(f"response_format.{key} does not go with the type {self.type}")
        match self.type:
            case "text":
                return {}
            case "json_object":
                return {"json_object": True}
            case "structural_tag":
                return {"structural_tag": {k: getattr(self, k) for k in given.keys() & _TAG_KEYS}}
            case "regex_schema" if self.regex_schema is not None:
                return {"regex": self.regex_schema}
            case "json_schema" if self.json_schema is not None:
                if (schema := self.json_schema.schema_) is not None:
                    return {"json": schema}
                if self.json_schema.model_extra:
                    raise _refusal("response_format.json_schema must hold its schema under schema")
                return {"json_object": True}
            case _:
                raise _refusal(f"response_format.{self.type} is required")


_TAG_KEYS = {"format", "structures", "triggers"}


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError("response_format", message)


class StructuredFields(WireModel):
    response_format: ResponseFormat | None = Field(None, description="The form of the output.")
    structured_outputs: dict[str, Any] | None = option_field("structured_outputs")
    guided_json: Schema | None = Field(None, description="As structured_outputs.json.")
    guided_regex: str | None = Field(None, description="As structured_outputs.regex.")
    guided_choice: list[str] | None = Field(None, description="As structured_outputs.choice.")
    guided_grammar: str | None = Field(None, description="As structured_outputs.grammar.")

    def constraint(self) -> tuple[str, dict[str, Any] | None]:
        """Returns the field that constrains the output, and its value as `structured_outputs`."""
        spellings = {
            "response_format": self.response_format and self.response_format.constraint(),
            "structured_outputs": {
                k: v for k, v in (self.structured_outputs or {}).items() if v is not None
            },
        }
        for kind in "json", "regex", "choice", "grammar":
            if (value := getattr(self, f"guided_{kind}")) is not None:
                spellings[f"guided_{kind}"] = {kind: value}
        first, *others = [name for name, value in spellings.items() if value] or [
            "structured_outputs"
        ]
        if others:
            raise InvalidRequestError(first, f"{first} and {others[0]} cannot both be set")
        return first, spellings[first]
