"""A message's content, where it comes as a list of parts."""

from collections.abc import Sequence

from pydantic import Field

from ...sampling.errors import InvalidRequestError
from .base import WireModel, required


class TextPart(WireModel):
    type: str = Field(description="Only text is supported.")
    text: str | None = Field(None, description="The part's text.")


def join_text(content: str | Sequence[TextPart] | None, path: str) -> str:
    """Every protocol joins parts alike, so that one turn is one prompt on all of them."""
    if isinstance(content, str | None):
        return content or ""
    return "\n".join(text_of(part, f"{path}[{index}]") for index, part in enumerate(content))


def text_of(part: TextPart, path: str) -> str:
    if part.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        raise InvalidRequestError(path, f"{path}: only text is supported, not {part.type[:40]!r}")
    return required(part.text, f"{path}.text")
