"""Granite 3: Llama with multipliers on its embeddings, queries, branches and logits."""

from dataclasses import replace

from ...architecture import Architecture
from ..family import Config, Family, read_positive, with_mixers
from . import llama


def describe(config: Config) -> Architecture:
    query_scale = read_positive(config, "attention_multiplier", 1)
    return replace(
        with_mixers(llama.describe(config), query_scale=query_scale),
        embedding_scale=read_positive(config, "embedding_multiplier", 1),
        residual_scale=read_positive(config, "residual_multiplier", 1),
        logit_scale=1 / read_positive(config, "logits_scaling", 1),
    )


GRANITE = Family(
    architecture="GraniteForCausalLM",
    model_type="granite",
    describe=describe,
    names=llama.NAMES,
    defaults={"max_position_embeddings": 2048},
)
