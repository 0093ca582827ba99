"""SmolLM3: Llama in which some layers have no rotary embeddings."""

from ...architecture import Architecture
from ...errors import StartupError
from ..family import Config, Family, read_size, read_sliding_layers, read_window, with_mixers
from . import llama


def describe(config: Config) -> Architecture:
    arch = llama.describe(config)
    count = len(arch.layers)
    if (rotates := config.get("no_rope_layers")) is None:  # despite its name, 1 means rotary
        period = read_size(config, "no_rope_layer_interval", 4)
        rotates = [(index + 1) % period for index in range(count)]
    if len(rotates) < count:
        raise StartupError(f"config.json: no_rope_layers names {len(rotates)} of {count} layers")
    windowed = bool(config.get("use_sliding_window"))
    sliding = read_sliding_layers(config, lambda index: windowed and not rotates[index])
    arch = with_mixers(arch, sliding, window=read_window(config))
    return with_mixers(arch, [not each for each in rotates], rotary=None)


SMOLLM3 = Family(
    architecture="SmolLM3ForCausalLM",
    model_type="smollm3",
    describe=describe,
    names=llama.NAMES,
    defaults={"max_position_embeddings": 32_768, "num_key_value_heads": 4}
    | {"rope_theta": 2e6, "tie_word_embeddings": True},
)
