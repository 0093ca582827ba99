"""The fields that chat and legacy completions have in common."""

from typing import Any

from pydantic import Field

from ....sampling.errors import InvalidRequestError
from ...protocol.base import WireModel
from ...protocol.prompt_fields import TruncationField
from ...protocol.response_format import StructuredFields
from ...protocol.sampling_fields import SamplingFields, merge_spellings, option_field
from ...protocol.unsupported import refuse_unsupported


class StreamOptions(WireModel):
    include_usage: bool | None = Field(None, description="End with a chunk that holds the usage.")


class OpenAIBody(SamplingFields, StructuredFields, TruncationField):
    model: str | None = Field(None, description="A name from /v1/models.")
    stream: bool | None = Field(None, description="Send server-sent events as tokens come.")
    stream_options: StreamOptions | None = Field(None, description="Options for the stream.")
    best_of: int | None = Field(None, description="Accepted only where it changes nothing.")
    prompt_logprobs: int | None = option_field("prompt_logprobs")
    return_token_ids: bool | None = Field(None, description="Add the prompt's and output's ids.")
    return_drafted: bool | None = Field(None, description="Say which tokens were accepted drafts.")

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options_and_names(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the sampling options, and the field that set each."""
        refuse_unsupported(self)
        options, names = merge_spellings([*self.spellings(), self.constraint()])
        if self.best_of is not None and not 1 <= self.best_of <= (options.get("n") or 1):
            message = "best_of must be from 1 to n; more is not supported"
            raise InvalidRequestError("best_of", message)
        return options | {"prompt_logprobs": self.prompt_logprobs}, names
