"""Fields that decide how a prompt becomes tokens."""

from typing import Any

from pydantic import Field

from ...engine.inputs.processor import InputOptions
from .base import WireModel
from .sampling_fields import token_limit

SPECIAL_TOKENS = Field(
    None, description="Read control tokens typed in user and tool text as tokens, not as text."
)


class TruncationField(WireModel):
    truncate_prompt_tokens: int | None = Field(
        None, description="Keep only the prompt's last so many tokens; -1 keeps what fits."
    )

    def input_options(self, **options: Any) -> InputOptions:
        token_limit("truncate_prompt_tokens", self.truncate_prompt_tokens)
        return InputOptions(truncate_prompt_tokens=self.truncate_prompt_tokens, **options)
