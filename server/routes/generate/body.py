"""The request of /generate."""

from typing import Any

from pydantic import Field

from ....engine.inputs.processor import InputOptions
from ....sampling.errors import InvalidRequestError
from ...protocol.response_format import Schema, StructuredFields
from ...protocol.sampling_fields import SamplingFields, option_field
from ...protocol.unsupported import refuse_unsupported
from ...service import Job

DEFAULT_MAX_TOKENS = 128
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "sampling_seed": "seed",
}
_CONSTRAINTS = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}


class NestedParams(SamplingFields):
    max_new_tokens: int | None = Field(None, description="As max_tokens.")
    min_new_tokens: int | None = Field(None, description="As min_tokens.")
    no_stop_trim: bool | None = Field(None, description="As include_stop_str_in_output.")
    sampling_seed: int | None = Field(None, description="As seed.")
    json_schema: Schema | None = Field(None, description="What the text must satisfy.")
    regex: str | None = Field(None, description="What the text must match.")
    ebnf: str | None = Field(None, description="The text's grammar.")
    structural_tag: str | dict[str, Any] | None = Field(None, description="In xgrammar's format.")

    def spellings(self) -> list[tuple[str, str, Any]]:
        """Lists each field as its path, the option that it sets, and its value."""
        found = [(name, name, value) for name, value in self.sampling_options().items()]
        found += [(name, option, getattr(self, name)) for name, option in _RENAMED.items()]
        for name, kind in _CONSTRAINTS.items():
            if (value := getattr(self, name)) is not None:
                found.append((name, "structured_outputs", {kind: value}))
        return [(f"sampling_params.{name}", option, value) for name, option, value in found]


class GenerateBody(SamplingFields, StructuredFields):
    model: str | None = Field(None, description="A name from /v1/models.")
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

    def to_job(self) -> Job:
        refuse_unsupported(self)
        spelling, constraint = self.constraint()
        spellings = [(name, name, value) for name, value in self.sampling_options().items()]
        spellings.append((spelling, "structured_outputs", constraint or None))
        if self.sampling_params is not None:
            refuse_unsupported(self.sampling_params, "sampling_params.")
            spellings += self.sampling_params.spellings()
        if self.return_logprob:
            spellings.append(("top_logprobs_num", "top_logprobs", self.top_logprobs_num or 0))
        elif self.top_logprobs_num:
            raise InvalidRequestError("top_logprobs_num", "top_logprobs_num needs return_logprob")
        elif self.logprob_start_len not in (None, -1):
            raise InvalidRequestError("logprob_start_len", "logprob_start_len needs return_logprob")
        if self.scores_prompt_from is not None:
            spellings.append(("top_logprobs_num", "prompt_logprobs", self.top_logprobs_num or 0))

        field, prompts, _ = self.prompts()
        options, names = {}, {"prompt": field}
        for name, option, value in spellings:
            if value is None:
                continue
            if options.setdefault(option, value) != value:
                raise InvalidRequestError(name, f"{name} and {names[option]} cannot both be set")
            names[option] = name
        return Job(
            model=self.model,
            prompts=prompts,
            options=options,
            inputs=InputOptions(default_max_tokens=DEFAULT_MAX_TOKENS),
            wire_names=names,
        )
