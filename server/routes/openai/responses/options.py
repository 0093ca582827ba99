"""The options for text and reasoning, which a request or an item of its input may set."""

from typing import Any, Literal

from pydantic import Field

from .....sampling.errors import invalid
from ....protocol.base import WireModel, required


class TextFormat(WireModel):
    type: Literal["text", "json_object", "json_schema"] = Field(description="The kind of output.")
    schema_: dict[str, Any] | None = Field(None, alias="schema", description="For either JSON.")
    name: str | None = Field(None, description="A label; the model does not see it.")
    description: str | None = Field(None, description="A label; the model does not see it.")
    strict: bool | None = Field(None, description="The schema is enforced either way.")

    def constraint(self) -> dict[str, Any]:
        if (self.model_extra or {}).get("json_schema") is not None:
            raise invalid("text.format.json_schema", " is chat's spelling; use text.format.schema")
        if self.type == "text":
            if self.schema_ is not None:
                raise invalid("text.format.schema", " does not go with the type text")
            return {}
        if self.type == "json_object" and not self.schema_:
            return {"json_object": True}
        return {"json": required(self.schema_, "text.format.schema")}


class TextOptions(WireModel):
    format: TextFormat | None = Field(None, description="The form of the output.")


class ReasoningOptions(WireModel):
    effort: str | None = Field(None, description="For the template; none is no thinking.")
