"""The fields that chat and legacy completions have in common."""

from typing import Any

from pydantic import Field

from ...sampling.errors import InvalidRequestError
from ..fields import SamplingFields, WireModel, refuse_unsupported
from .structured import StructuredFields

# Options of other servers that would change the result, each with the values that would not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),
    "audio": (),
    "cache_salt": (),
    "chat_template": (),
    "do_sample": (True,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "ebnf": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_whitespace_pattern": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "max_new_tokens": (),
    "min_new_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n_predict": (),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_embeds": (),
    "reasoning_effort": ("none",),
    "regex": (),
    "repeat_penalty": (1,),
    "return_tokens_as_token_ids": (False,),
    "sampling_params": ({},),
    "structural_tag": (),
    "suffix": ("",),
    "tfs_z": (1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_a": (0,),
    "top_n_sigma": (0, -1),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
    "xtc_probability": (0,),
}


class StreamOptions(WireModel):
    include_usage: bool | None = Field(None, description="End with a chunk that holds the usage.")


class OpenAIBody(SamplingFields, StructuredFields):
    model: str | None = Field(None, description="A name from /v1/models.")
    stream: bool | None = Field(None, description="Send server-sent events as tokens come.")
    stream_options: StreamOptions | None = Field(None, description="Options for the stream.")
    best_of: int | None = Field(None, description="Accepted only where it changes nothing.")
    return_token_ids: bool | None = Field(None, description="Add the prompt's and output's ids.")

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def refuse_what_we_lack(self) -> None:
        refuse_unsupported(self, UNSUPPORTED)
        if self.best_of is not None and not 1 <= self.best_of <= (self.n or 1):
            raise InvalidRequestError(
                "best_of", "best_of must be from 1 to n; more is not supported"
            )
