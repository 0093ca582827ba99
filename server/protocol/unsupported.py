"""Well-known options that would change the result, and so are refused where a route lacks them."""

from collections.abc import Container
from typing import Any

from ...sampling.errors import InvalidRequestError
from .base import WireModel

# Each name maps to the values that change nothing, and so are accepted. A name that a route
# declares as a field is never looked up here, and must go on accepting those values.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),
    "audio": (),
    "background": (False,),
    "chat_template": (),
    "compaction": (),
    "conversation": (),
    "custom_logit_processor": (),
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
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_json_object": (False,),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "image_data": ([],),
    "input_embeds": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "lora_path": (),
    "max_completion_tokens": (),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "max_tokens": (),
    "min_new_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "n_predict": (-1,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt": (),
    "prompt_embeds": (),
    "regex": (),
    "repeat_penalty": (1,),
    "response_format": ({"type": "text"},),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_tokens_as_token_ids": (False,),
    "sampling_params": ({},),
    "structural_tag": (),
    "stop": ([],),
    "stop_regex": ([],),
    "stop_sequences": ([],),
    "structured_outputs": ({},),
    "suffix": ("",),
    "tfs_z": (1,),
    "thread": ({"type": "create"},),
    "token_ids_logprob": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_a": (0,),
    "top_n_sigma": (0, -1),
    "truncate_prompt_tokens": (),
    "truncation": ("disabled",),
    "truncation_side": ("left",),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}

# Routes that only count tokens may be sent a whole generation request. They refuse only these.
SHAPING_A_PROMPT = ("chat_template", "documents", "functions", "thread", "truncation_side")


def refuse_unsupported(
    body: WireModel, path: str = "", only: Container[str] = _NEUTRAL_VALUES
) -> None:
    for name, value in (body.model_extra or {}).items():
        if name in only and value is not None and value not in _NEUTRAL_VALUES[name]:
            raise InvalidRequestError(
                path + name, f"{path}{name} is not supported here; leave it out"
            )
