"""The fields that chat and legacy completions have in common."""

from typing import Any

from pydantic import Field

from ....sampling.errors import InvalidRequestError
from ...protocol.base import WireModel
from ...protocol.response_format import StructuredFields
from ...protocol.sampling_fields import SamplingFields, option_field
from ...protocol.unsupported import refuse_unsupported


class StreamOptions(WireModel):
    include_usage: bool | None = Field(None, description="End with a chunk that holds the usage.")


class OpenAIBody(SamplingFields, StructuredFields):
    model: str | None = Field(None, description="A name from /v1/models.")
    stream: bool | None = Field(None, description="Send server-sent events as tokens come.")
    stream_options: StreamOptions | None = Field(None, description="Options for the stream.")
    best_of: int | None = Field(None, description="Accepted only where it changes nothing.")
    prompt_logprobs: int | None = option_field("prompt_logprobs")
    return_token_ids: bool | None = Field(None, description="Add the prompt's and output's ids.")

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling_options(self) -> dict[str, Any]:
        return super().sampling_options() | {"prompt_logprobs": self.prompt_logprobs}

    def refuse_unsupported_fields(self) -> None:
        refuse_unsupported(self)
        if self.best_of is not None and not 1 <= self.best_of <= (
            self.sampling_options()["n"] or 1
        ):
            raise InvalidRequestError(
                "best_of", "best_of must be from 1 to n; more is not supported"
            )
