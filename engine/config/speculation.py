"""Checks `--speculative-config`, whose keys and methods are spelled as in vLLM."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ...sampling.checks import BOOLEAN, Integer, ValueType
from ...sampling.errors import invalid, refuse
from ..errors import nearest
from ..settings import QUANTIZATION, TEXT

logger = logging.getLogger(__name__)

# Each method, with its default `num_speculative_tokens`.
METHODS = {"ngram": 8, "draft_model": 4, "mtp": 4, "eagle3": 4}
MAX_DRAFTS = 32


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """`--speculative-config`, once it is checked and its defaults are filled in."""

    method: str  # ngram, draft_model, mtp or eagle3
    num_speculative_tokens: int  # the most drafts that one row has in one step
    model: str | None = None  # the drafter's checkpoint; for mtp, the served model's by default
    revision: str | None = None
    quantization: str | None = None  # of the drafter
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 4
    adaptive: bool = True  # if not, every row verifies all the drafts that it can have


_LOADED = "draft_model", "mtp", "eagle3"  # the methods that have weights
# Each key's type, and the methods that take it.
_KEYS: dict[str, tuple[ValueType, tuple[str, ...]]] = {
    "num_speculative_tokens": (Integer(1, MAX_DRAFTS), (*METHODS,)),
    "adaptive": (BOOLEAN, (*METHODS,)),
    "model": (TEXT, _LOADED),
    "revision": (TEXT, _LOADED),
    "quantization": (QUANTIZATION, _LOADED),
    "prompt_lookup_min": (Integer(1), ("ngram",)),
    "prompt_lookup_max": (Integer(1), ("ngram",)),
}
_NGRAM_NAMES = "ngram", "[ngram]", "ngram_gpu"  # as a method, or as a model
# vLLM takes the method from a model's name. The first of these that the name holds decides.
_NAME_HINTS = {"eagle3": "eagle3", "eagle-": "eagle", "dflash": "dflash", "dspark": "dspark"}
_LACKED_METHODS = (
    *("eagle", "medusa", "mlp_speculator", "suffix", "dflash", "dspark"),
    *("custom_class", "extract_hidden_states"),
)
# vLLM's keys that could change only the speed, by the reason why they do not.
_NO_OPS = {
    "XLA compiles every shape, with the platform's kernels": """
        enforce_eager attention_backend moe_backend disable_padded_drafter_batch
        use_local_argmax_reduction""",
    "a drafter has the model's devices, context and kind of cache": """
        draft_tensor_parallel_size max_model_len kv_cache_dtype draft_load_config""",
    "no code from a model runs": "code_revision",
    "the number of drafts adapts by itself": """
        disable_by_batch_size num_speculative_tokens_per_batch_size enable_adaptive_verification""",
    "drafts form one chain, and each is accepted if the sampler draws it": """
        speculative_token_tree draft_sample_method rejection_sample_method""",
}
_WHY_NO_OP = {key: why for why, keys in _NO_OPS.items() for key in keys.split()}
# vLLM's keys that ask for what we lack, unless they are false. A * stands for any text.
_LACKED_KEYS = {
    "parallel_drafting": "a drafter writes one token at a time",
    "use_heterogeneous_vocab": "a draft model must have the model's tokenizer",
    "synthetic_acceptance_*": "a draft is accepted only if the sampler draws it",
    "suffix_decoding_*": "use the method ngram",
}


def check_speculation(name: str, value: Any) -> SpeculativeConfig | None:
    """Takes a mapping or its JSON."""
    if isinstance(value, SpeculativeConfig):
        return value
    if (given := _read_keys(name, value)) is None:
        return None
    method = _choose_method(name, given.pop("method", None), given.get("model"))
    if method == "ngram" and given.get("model") in _NGRAM_NAMES:
        del given["model"]
    checked: dict[str, Any] = {"num_speculative_tokens": METHODS[method]}
    for key, each in given.items():
        if not _has_effect(f"{name}.{key}", key, each):
            continue
        kind, methods = _KEYS[key]
        if method not in methods:
            raise invalid(f"{name}.{key}", f" is not for {method}, but for {', '.join(methods)}")
        checked[key] = kind.check(f"{name}.{key}", each)
    if method in ("draft_model", "eagle3") and not checked.get("model"):
        raise invalid(f"{name}.model", f" is needed for {method}: a hub id or a folder")
    # As in vLLM, one of these two stands for both.
    if sizes := [checked[k] for k in ("prompt_lookup_min", "prompt_lookup_max") if k in checked]:
        if sizes[0] > sizes[-1]:
            wanted = f"at most prompt_lookup_max ({sizes[-1]})"
            raise refuse(f"{name}.prompt_lookup_min", wanted, sizes[0])
        checked |= {"prompt_lookup_min": sizes[0], "prompt_lookup_max": sizes[-1]}
    return SpeculativeConfig(method=method, **checked)


def _read_keys(name: str, value: Any) -> dict[str, Any] | None:
    """Returns the keys that are not null, or `None` if the value turns speculation off."""
    example = """such as '{"method": "ngram"}'"""
    if isinstance(value, str):
        try:
            value = None if value in ("", "None") else json.loads(value)
        except (ValueError, RecursionError) as error:
            raise invalid(name, f" is not valid JSON ({error}); give a value {example}") from None
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise refuse(name, f"a dict or its JSON, {example}", value)
    given = {str(key).replace("-", "_"): each for key, each in value.items() if each is not None}
    known = ["method", *_KEYS, *_WHY_NO_OP]
    for key in given:
        if key not in known and not any(fnmatchcase(key, lacked) for lacked in _LACKED_KEYS):
            raise invalid(name, f" has the unknown key {key!r}; {nearest(key, known)}")
    return given


def _choose_method(name: str, method: Any, model: Any) -> str:
    choices, advice = f"one of {', '.join(METHODS)}", ""
    if method is None:
        if model is None:
            raise invalid(name, f" needs a model, or a method: {choices}")
        hinted = (hinted for hint, hinted in _NAME_HINTS.items() if hint in str(model).lower())
        method = "ngram" if model in _NGRAM_NAMES else next(hinted, "draft_model")
        advice = " (the model's name suggests it; if that is wrong, give the method)"
    if method in _LACKED_METHODS:
        raise invalid(f"{name}.method", f" {method} is not supported{advice}; use {choices}")
    if method in _NGRAM_NAMES:
        return "ngram"
    if isinstance(method, str) and method.endswith("_mtp"):  # vLLM has one for each family
        return "mtp"
    if not isinstance(method, str) or method not in METHODS:
        raise refuse(f"{name}.method", choices, method)
    return method


def _has_effect(path: str, key: str, value: Any) -> bool:
    """Logs a key that changes nothing here, and refuses one that asks for what we lack."""
    why = _WHY_NO_OP.get(key)
    if key == "rejection_sample_method" and value == "synthetic":
        raise invalid(path, f" synthetic is not supported; {why}")
    for pattern, advice in _LACKED_KEYS.items():
        if fnmatchcase(key, pattern):
            if value is not False:
                raise invalid(path, f" is not supported; {advice}")
            why = "it is the default"
    if why:
        logger.info("%s changes nothing here: %s", path, why)
    return why is None
