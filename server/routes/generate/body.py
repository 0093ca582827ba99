"""The request of /generate."""

from typing import Any

from pydantic import Field

from ....sampling.errors import InvalidRequestError, invalid
from ...protocol.prompt_fields import TruncationField
from ...protocol.response_format import PeerConstraints, StructuredFields
from ...protocol.sampling_fields import (
    SamplingFields,
    Spelling,
    default_limit,
    merge_spellings,
    option_field,
)
from ...protocol.unsupported import refuse_unsupported
from ...service import Job

DEFAULT_MAX_TOKENS = 128


class NestedParams(SamplingFields, PeerConstraints):
    def spellings(self) -> list[Spelling]:
        found = super().spellings()
        found += [Spelling(k, "structured_outputs", v) for k, v in self.constraints().items()]
        return [each._replace(path=f"sampling_params.{each.path}") for each in found]


class GenerateBody(SamplingFields, StructuredFields, TruncationField):
    model: str | None = Field(None, description="A name from /v1/models.")
    lora_path: str | list[str | None] | None = Field(
        None, description="A loaded adapter's name, or one for each prompt."
    )
    rid: str | int | list[str | int] | None = Field(
        None, description="An id for the result, or one for each."
    )
    prompt: str | list[str] | None = Field(None, description="Text, in the flat form.")
    text: str | list[str] | None = Field(None, description="Text, in the nested form.")
    input_ids: list[int] | list[list[int]] | None = Field(None, description="In place of text.")
    sampling_params: NestedParams | None = Field(None, description="The nested form's options.")
    stream: bool | None = Field(None, description="Send server-sent events as tokens come.")
    return_logprob: bool | None = Field(None, description="Report each token's logprob.")
    top_logprobs_num: int | None = option_field("top_logprobs")
    logprob_start_len: int | None = Field(None, ge=-1, description="Score the prompt from here on.")

    @property
    def is_nested(self) -> bool:
        return self.text is not None or self.sampling_params is not None

    @property
    def scores_prompt_from(self) -> int | None:
        return (
            self.logprob_start_len if self.return_logprob and self.logprob_start_len != -1 else None
        )

    def prompts(self) -> tuple[str, list[Any], bool]:
        """Returns the prompts' field, the prompts, and whether they came as a list."""
        given = [
            name for name in ("prompt", "text", "input_ids") if getattr(self, name) is not None
        ]
        if len(given) != 1:
            raise InvalidRequestError("prompt", "send one of prompt, text and input_ids")
        value = getattr(self, given[0])
        is_list = isinstance(value, list) and bool(value) and not isinstance(value[0], int)
        return given[0], value if is_list else [value], is_list

    def rids(self) -> list[list[str]]:
        """For each prompt, its one id or those of its choices."""
        rids, count = self._for_each_prompt("rid"), len(self.prompts()[1])
        each = len(rids) // count or 1
        return [list(map(str, rids[at : at + each])) for at in range(0, len(rids), each)]

    def _for_each_prompt(self, field: str) -> list[Any]:
        value, count = getattr(self, field), len(self.prompts()[1])
        if not isinstance(value, list):
            return [] if value is None else [value] * count
        if len(value) % count if field == "rid" else len(value) != count:
            raise invalid(field, f" has {len(value)} entries for {count} prompts")
        return value

    def to_job(self) -> Job:
        refuse_unsupported(self)
        spellings = [*self.spellings(), self.constraint()]
        if self.sampling_params is not None:
            refuse_unsupported(self.sampling_params, "sampling_params.")
            spellings += self.sampling_params.spellings()
        alternatives = self.top_logprobs_num or 0
        if self.return_logprob:
            spellings.append(Spelling("top_logprobs_num", "top_logprobs", alternatives))
        elif self.top_logprobs_num:
            raise InvalidRequestError("top_logprobs_num", "top_logprobs_num needs return_logprob")
        elif self.logprob_start_len not in (None, -1):
            raise InvalidRequestError("logprob_start_len", "logprob_start_len needs return_logprob")
        if self.scores_prompt_from is not None:
            spellings.append(Spelling("top_logprobs_num", "prompt_logprobs", alternatives))

        field, prompts, _ = self.prompts()
        options, names = merge_spellings(spellings)
        return Job(
            model=self.model,
            adapters=self._for_each_prompt("lora_path"),
            prompts=prompts,
            options=options,
            inputs=self.input_options(
                default_max_tokens=default_limit(options, DEFAULT_MAX_TOKENS)
            ),
            wire_names=names | {"prompt": field},
            rids=self.rids(),
        )
