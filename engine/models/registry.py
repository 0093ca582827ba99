"""Chooses the family that config.json names."""

from ..architecture import Architecture
from ..errors import StartupError
from .family import Config, Family, refuse_if_set
from .gemma import GEMMA2, GEMMA3, GEMMA3_MULTIMODAL
from .gpt2 import GPT2
from .llama import LLAMA
from .mistral import MISTRAL, MIXTRAL
from .qwen import QWEN2, QWEN3, QWEN3_MOE

FAMILIES = {
    "LlamaForCausalLM": LLAMA,
    "MistralForCausalLM": MISTRAL,
    "MixtralForCausalLM": MIXTRAL,
    "Qwen2ForCausalLM": QWEN2,
    "Qwen3ForCausalLM": QWEN3,
    "Qwen3MoeForCausalLM": QWEN3_MOE,
    "Gemma2ForCausalLM": GEMMA2,
    "Gemma3ForCausalLM": GEMMA3,
    "Gemma3ForConditionalGeneration": GEMMA3_MULTIMODAL,
    "GPT2LMHeadModel": GPT2,
}
# A config that was saved without its model has no `architectures`, so `model_type` decides.
_BY_MODEL_TYPE = {family.model_type: name for name, family in FAMILIES.items()}


def identify(config: Config) -> tuple[Family, Architecture]:
    try:
        model_type = str(config.get("model_type"))
        name = (config.get("architectures") or [_BY_MODEL_TYPE.get(model_type, model_type)])[0]
        if name not in FAMILIES:
            supported = ", ".join(FAMILIES)
            raise StartupError(f"the architecture {name} is not supported; supported: {supported}")
        for level in config, config.get("text_config") or {}:
            _refuse_for_any_family(level)
        family = FAMILIES[name]
        arch = family.describe({**family.defaults, **config})
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"config.json holds a value that cannot be used: {error}") from None
    if arch.heads % arch.kv_heads:
        raise StartupError(
            f"config.json: {arch.kv_heads} KV heads do not divide {arch.heads} heads"
        )
    if arch.moe and arch.moe.experts_per_token > arch.moe.experts:
        raise StartupError("config.json: num_experts_per_tok is more than there are experts")
    return family, arch


def _refuse_for_any_family(config: Config) -> None:
    """Refuse the unsupported keys that transformers obeys in every architecture."""
    refuse_if_set(config, "per_layer_config")
    if config.get("is_causal") not in (None, True):
        raise StartupError("config.json: is_causal: false is not supported")
    for key in "quantization_config", "compression_config", "quantization":
        if settings := config.get(key):
            raise StartupError(
                f"checkpoints quantised with {settings.get('quant_method', key)} are not "
                "supported; load the original weights with --quantization int8"
            )
