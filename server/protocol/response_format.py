"""Turns `response_format` and other servers' fields into the option `structured_outputs`."""

from typing import Any, Literal

from pydantic import Field

from ...sampling.errors import InvalidRequestError
from .base import WireModel
from .sampling_fields import Spelling, option_field

Schema = dict[str, Any] | str | bool

_TAG_KEYS = {"format", "structures", "triggers"}
_JSON_KEYS = {"schema", "json_schema"}
_PAYLOAD_KEYS = {*_TAG_KEYS, *_JSON_KEYS, "regex_schema", "regex"}
_KEYS_OF_TYPES = {
    "text": set(),
    "json_object": _JSON_KEYS,
    "json_schema": _JSON_KEYS,
    "regex_schema": {"regex_schema"},
    "structural_tag": _TAG_KEYS,
}
# The key of `structured_outputs` that each field sets.
_KINDS = {
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
    **{kind: kind for kind in ("regex", "grammar", "structural_tag")},
    "json_schema": "json",
    "ebnf": "grammar",
}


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
    schema_: Schema | None = Field(None, alias="schema", description="For json_object.")
    regex_schema: str | None = Field(None, description="For regex_schema.")
    format: dict[str, Any] | None = Field(None, description="For structural_tag.")
    structures: list[dict[str, Any]] | None = Field(None, description="For the older tags.")
    triggers: list[str] | None = Field(None, description="For the older tags.")

    def constraint(self) -> dict[str, Any]:
        given = {"schema" if k == "schema_" else k for k, value in self if value is not None}
        # A schema in the wrong place must not pass for no schema.
        for key in sorted((given & _PAYLOAD_KEYS) - _KEYS_OF_TYPES[self.type]):
            raise _refusal(f"response_format.{key} does not go with the type {self.type}")
        match self.type:
            case "text":
                return {}
            case "structural_tag":
                return {"structural_tag": {k: getattr(self, k) for k in given & _TAG_KEYS}}
            case "regex_schema" if self.regex_schema is not None:
                return {"regex": self.regex_schema}
            case "json_object":
                schema = self._schema()
                return {"json_object": True} if schema in (None, {}) else {"json": schema}
            case "json_schema" if given & _JSON_KEYS:
                schema = self._schema()
                return {"json_object": True} if schema is None else {"json": schema}
            case _:
                raise _refusal(f"response_format.{self.type} is required")

    def _schema(self) -> Schema | None:
        wrapper = self.json_schema or JsonSchemaFormat.model_construct()
        if wrapper.schema_ is None:
            if wrapper.model_extra:
                raise _refusal("response_format.json_schema must hold its schema under schema")
            return self.schema_
        if self.schema_ not in (None, wrapper.schema_):
            raise _refusal("response_format has one schema in schema and another in json_schema")
        return wrapper.schema_


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError("response_format", message)


class PeerConstraints(WireModel):
    """SGLang's and llama.cpp's fields."""

    json_schema: Schema | None = Field(None, description="As structured_outputs.json.")
    regex: str | None = Field(None, description="As structured_outputs.regex.")
    ebnf: str | None = Field(None, description="As structured_outputs.grammar.")
    grammar: str | None = Field(None, description="As structured_outputs.grammar; empty is unset.")
    structural_tag: str | dict[str, Any] | None = Field(None, description="In xgrammar's format.")

    def constraints(self) -> dict[str, dict[str, Any]]:
        """Each field that constrains the output, with its value as `structured_outputs`."""
        given = {name: getattr(self, name, None) for name in _KINDS}
        given["grammar"] = self.grammar or None
        return {name: {_KINDS[name]: value} for name, value in given.items() if value is not None}


class StructuredFields(PeerConstraints):
    response_format: ResponseFormat | None = Field(None, description="The form of the output.")
    structured_outputs: dict[str, Any] | None = option_field("structured_outputs")
    guided_json: Schema | None = Field(None, description="As structured_outputs.json.")
    guided_regex: str | None = Field(None, description="As structured_outputs.regex.")
    guided_choice: list[str] | None = Field(None, description="As structured_outputs.choice.")
    guided_grammar: str | None = Field(None, description="As structured_outputs.grammar.")

    def constraint(self) -> Spelling:
        own = {k: v for k, v in (self.structured_outputs or {}).items() if v is not None}
        form = self.response_format.constraint() if self.response_format else {}
        spellings = {"response_format": form, "structured_outputs": own, **self.constraints()}
        if "json_object" in form and any("json" in value for value in spellings.values()):
            del spellings["response_format"]  # the schema says which JSON
        first, *others = [name for name, value in spellings.items() if value] or [
            "structured_outputs"
        ]
        for other in others:
            if spellings[other] != spellings[first]:
                raise InvalidRequestError(first, f"{first} and {other} cannot both be set")
        return Spelling(first, "structured_outputs", spellings[first] or None)
