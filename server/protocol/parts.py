"""A turn's content on chat and Messages. Both read the same parts, since gateways and frameworks
pass one provider's blocks on to the other.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ...engine.chat.conversation import Message, make_call
from ...sampling.errors import InvalidRequestError
from .base import TEXT_TYPES, TextPart, WireModel, join_lines, required, text_of
from .files import text_of_file
from .loose_content import as_parts, record_text, tool_output

Role = Literal["system", "developer", "user", "assistant", "tool"]

CACHE_CONTROL = Field(None, description="Has no effect: every prefix is cached.")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_RESULTS = ("tool_result", "mcp_tool_result")  # hosted tools' results have the same ending
_WORDLESS = ("fallback", "mcp_tool_listing")  # Anthropic's own models do not see these either
# Each field that holds words, with the types of part that read it.
_READ_BY = {
    "text": (*TEXT_TYPES, *_THOUGHTS),
    "refusal": ("refusal",),
    "thinking": _THOUGHTS,
    "reasoning": _THOUGHTS,
    "input": _CALLS,
    "content": ("search_result", "compaction", "tool_result"),
    "title": ("document", "search_result", "compaction"),
    "context": ("document",),
    "source": ("document", "search_result", "compaction"),
    "file": ("file",),
    "file_data": ("file", "input_file"),
}


class File(WireModel):
    filename: str | None = Field(None, description="Its name, which the model sees.")
    file_data: str | None = Field(None, description="Text, as a data URL or in base64.")


class Source(WireModel):
    type: str = Field(description="text, content, or base64 that holds text.")
    media_type: str | None = Field(None, description="Of data.")
    data: str | None = Field(None, description="For text and base64.")
    content: "Content" = Field(None, description="For content.")

    def to_text(self, path: str) -> str:
        match self.type:
            case "text":
                return required(self.data, f"{path}.data")
            case "base64":
                return text_of_file(required(self.data, f"{path}.data"), path, self.media_type)
            case "content":
                return content_text(self.content, f"{path}.content")
            case _:
                message = f"{path}: files are neither stored nor fetched here; send the text itself"
                raise InvalidRequestError(path, message)


class Part(TextPart):
    type: str = Field("text", description="Any part that holds only text, a call or its result.")
    cache_control: dict[str, Any] | None = CACHE_CONTROL
    thinking: "Content" = Field(None, description="An assistant's reasoning.")
    reasoning: str | None = Field(None, description="As thinking.")
    signature: str | None = Field(None, description="As it was returned; it is not checked.")
    id: str | None = Field(None, description="A call's id.")
    name: str | None = Field(None, description="The tool that was called.")
    input: dict[str, Any] | str | None = Field(None, description="A call's arguments.")
    tool_use_id: str | None = Field(None, description="The call that a result answers.")
    content: "Content" = Field(None, description="What a tool or a search returned; any JSON.")
    is_error: bool | None = Field(None, description="The tool failed.")
    status: str | None = Field(None, description="failed is as is_error.")
    title: str | None = Field(None, description="Of a document or a search result.")
    context: str | None = Field(None, description="About a document.")
    source: str | Source | None = Field(None, description="A document, or a result's origin.")
    file: File | None = Field(None, description="A text file.")
    tool_name: str | None = Field(None, description="The tool that a reference points to.")
    tool: dict[str, Any] | None = Field(None, description="The tool that is added or removed.")

    @model_validator(mode="before")
    @classmethod
    def _with_readable_content(cls, part: Any) -> Any:
        match part:
            case {"type": "browser_state"}:
                return {"text": record_text(part)}
            case {"type": str(kind), "content": content} if kind.endswith("tool_result"):
                read = tool_output if kind in _RESULTS else record_text
                return part | {"content": read(content)}
        return part

    def unread_fields(self) -> list[str]:
        kind = "tool_result" if self.type.endswith("tool_result") else self.type
        given = (name for name in self.model_fields_set & _READ_BY.keys() if getattr(self, name))
        return super().unread_fields() + sorted(n for n in given if kind not in _READ_BY[n])

    def to_text(self, path: str) -> str:
        match self.type:
            case "document" if isinstance(self.source, Source):
                return join_lines(self.title, self.context, self.source.to_text(f"{path}.source"))
            case "document":
                raise InvalidRequestError(f"{path}.source", f"{path}.source must be an object")
            case "search_result" | "compaction" if not isinstance(self.source, Source):
                text = content_text(self.content, f"{path}.content")
                return join_lines(self.title, self.source, text)
            case "file" if self.file:
                file = TextPart(type="file", **dict(vars(self.file)))
                return text_of(file, f"{path}.file")
            case "tool_reference":
                return f"The tool {required(self.tool_name, f'{path}.tool_name')} is available."
            case kind if kind in _THOUGHTS:
                thought = content_text(self.thinking, f"{path}.thinking")
                return join_lines(thought, self.reasoning, self.text)
            case _:
                return text_of(self, path)

    def to_result(self, path: str) -> Message:
        failed = bool(self.is_error) or self.status == "failed"
        text = "Error: " * failed + content_text(self.content, f"{path}.content")
        return Message("tool", text, call_id=self.tool_use_id)


Content = Annotated[str | list[Part] | None, BeforeValidator(as_parts)]
Source.model_rebuild()
Part.model_rebuild()


def _parts_of(
    content: list[Part] | None, path: str, skipped: tuple[str, ...] = ()
) -> Iterator[tuple[Part, str]]:
    parts, skipped = enumerate(content or ()), _WORDLESS + skipped
    return ((part, f"{path}[{index}]") for index, part in parts if part.type not in skipped)


def content_text(content: Content, path: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.to_text(at) for part, at in _parts_of(content, path))


def read_turn(
    role: Role, content: Content, path: str, applied: tuple[str, ...] = ()
) -> list[Message]:
    """Returns at least one message. Each tool result is one of its own, and splits the turn.

    `applied` lists the types of the parts that the route acts on itself.
    """
    if isinstance(content, str):
        return [Message(role, content)]
    messages = []
    runs = groupby(
        _parts_of(content, path, applied), lambda each: each[0].type.endswith("tool_result")
    )
    for are_results, run in runs:
        if are_results:
            messages += [part.to_result(at) for part, at in run]
            continue
        texts, thoughts, calls = [], [], []
        for part, at in run:
            if role == "assistant" and part.type in _CALLS:
                calls.append(make_call(part.id, required(part.name, f"{at}.name"), part.input, at))
            elif role == "assistant" and part.type in _THOUGHTS:
                thoughts.append(part.to_text(at))
            else:
                texts.append(part.to_text(at))
        reasoning = join_lines(*thoughts)
        messages.append(Message(role, "\n".join(texts), reasoning=reasoning, calls=tuple(calls)))
    return messages or [Message(role)]
