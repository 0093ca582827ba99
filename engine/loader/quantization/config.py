"""Reads `quantization_config`: which modules are quantized and how, or why we cannot serve them.

This is all that `plan` and dummy weights have. A real start lets the stored tensors correct it.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from ...errors import StartupError
from ...kernels.quantized import GROUP_MULTIPLE, SCALE_DTYPES, WeightFormat
from ...layers.quantization.weight_only import WeightOnly
from ...models.family import Config


class Module(NamedTuple):
    names: list[str]  # every name that it may have in a checkpoint of its family
    role: Literal["embedding", "head", "expert", "linear"]


@dataclass(frozen=True)
class Quantization:
    name: str  # as `--quantization` spells it
    method_of: Callable[[Module], WeightOnly | None]
    # The groups' and blocks' sizes. Shapes alone cannot give them, since the last may be short.
    block_inputs: tuple[int, ...] = ()
    block_outputs: tuple[int, ...] = ()
    zeros_less_one: bool = False  # as in GPTQ's version 1


def read_quantization(config: Config) -> Quantization | None:
    """Raises `StartupError` for a variant that is not supported."""
    levels = [config, config.get("text_config") or {}]
    if any(level.get("quantization") for level in levels):
        refuse("MLX's `quantization`")
    keys = "quantization_config", "compression_config"
    settings = next((level[key] for key in keys for level in levels if level.get(key)), None)
    if settings is None:
        return None
    dtypes = (level.get(key) for level in levels for key in ("dtype", "torch_dtype"))
    dtype = next((each for each in dtypes if each in SCALE_DTYPES), "bfloat16")
    try:
        name = _name_of(settings)
        if name not in _READERS:
            variant = settings.get("quant_algo") or settings.get("bnb_4bit_quant_type")
            refuse(f"{name} ({variant})" if variant else name)
        return _READERS[name](settings, dtype)
    except KeyError as error:
        raise StartupError(f"config.json: quantization_config lacks {error}") from None
    except (AttributeError, TypeError, ValueError, re.error) as error:
        message = f"config.json: quantization_config holds a value that cannot be used: {error}"
        raise StartupError(message) from None


def refuse(variant: str) -> NoReturn:
    raise StartupError(
        f"checkpoints quantised with {variant} are not supported; use one in FP8, "
        "compressed-tensors, MXFP4, AWQ or GPTQ, or the original weights with --quantization int8"
    )


def _name_of(settings: Config) -> str:
    nested = "config_groups" in _dict(settings.get("quantization_config"))
    if nested or settings.get("quant_method") == "sparseml":
        return "compressed-tensors"  # as its first releases wrote it
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method") or "an unnamed quant_method").lower()


def _read_fp8(settings: Config, dtype: str) -> Quantization:
    for key, usual in ("fmt", "e4m3"), ("expert_dtype", "fp8"):
        if (value := settings.get(key) or usual) != usual:
            refuse(f"fp8 whose {key} is {value}")
    outputs, inputs = settings.get("weight_block_size") or (None, None)
    method = WeightOnly(WeightFormat("fp8", _group_size(inputs, "fp8")))
    skipped = _skip_list(settings)

    def method_of(module: Module) -> WeightOnly | None:
        return method if module.role in ("linear", "expert") and not skipped(module) else None

    return Quantization("fp8", method_of, _sizes([inputs]), _sizes([outputs]))


def _read_mxfp4(settings: Config, dtype: str) -> Quantization:
    method, skipped = WeightOnly(WeightFormat("fp4", 32, "uint8")), _skip_list(settings)

    def method_of(module: Module) -> WeightOnly | None:
        return method if module.role == "expert" and not skipped(module) else None

    return Quantization("mxfp4", method_of, (32,))


def _read_awq(settings: Config, dtype: str) -> Quantization:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm":
        refuse(f"awq in its {version} layout")
    if settings.get("backend") == "llm-awq":
        refuse("awq in its llm-awq layout")
    if (bits := settings.get("bits", 4)) != 4:
        refuse(f"awq of {bits} bits")
    if not settings.get("zero_point", True) and not settings.get("sym"):
        refuse("awq with no zero points")
    size = _group_size(settings.get("group_size", 128), "awq")
    method = WeightOnly(WeightFormat("int4", size, "float16", settings.get("zero_point", True)))
    skipped = _skip_list(settings)

    def method_of(module: Module) -> WeightOnly | None:
        return method if module.role in ("linear", "expert") and not skipped(module) else None

    return Quantization("awq", method_of, _sizes([size]))


def _read_gptq(settings: Config, dtype: str) -> Quantization:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        refuse(f"gptq in the {'marlin' if layout == 'gptq' else layout} layout")
    if (words := str(settings.get("pack_dtype") or "int32").removeprefix("torch.")) != "int32":
        refuse(f"gptq packed in {words}")
    for key in "adapter", "rotation":
        if settings.get(key):
            refuse(f"gptq's {key}")
    usual = _gptq_method(settings)
    # The first pattern that matches decides. One that starts with "-:" leaves a module as it is.
    exceptions = [
        (
            re.compile(re.sub(r"^[-+]:", "", pattern)),
            None if pattern.startswith("-:") else _gptq_method({**settings, **_dict(changes)}),
        )
        for pattern, changes in (settings.get("dynamic") or {}).items()
    ]
    skipped = _skip_list(settings)
    only = [
        name
        for entry in settings.get("modules_in_block_to_quantize") or ()
        for name in ([entry] if isinstance(entry, str) else entry)
    ]
    listed = _names_matcher(only)

    def method_of(module: Module) -> WeightOnly | None:
        if module.role == "embedding" or skipped(module):
            return None
        if not (settings.get("lm_head") if module.role == "head" else not only or listed(module)):
            return None
        matching = (found for pattern, found in exceptions if any(map(pattern.match, module.names)))
        return next(matching, usual)

    methods = [usual, *(method for _, method in exceptions if method)]
    sizes = _sizes(method.format.group_size for method in methods)
    return Quantization("gptq", method_of, sizes, zeros_less_one=layout == "gptq")


def _gptq_method(settings: Config) -> WeightOnly:
    if (bits := settings["bits"]) not in (4, 8):
        refuse(f"gptq of {bits} bits")
    size = _group_size(settings.get("group_size", 128), "gptq")
    form = WeightFormat(
        "int4" if bits == 4 else "int8", size, "float16", not settings.get("sym", True)
    )
    scattered = size and settings.get("desc_act") and not settings.get("static_groups")
    return WeightOnly(form, reordered=bool(scattered))


def _read_compressed_tensors(settings: Config, dtype: str) -> Quantization | None:
    if (sparsity := _dict(settings.get("sparsity_config")).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors' {sparsity} sparsity")
    for key in "transform_config", "moe_sparsity_config":
        if any(_dict(settings.get(key)).values()):
            refuse(f"compressed-tensors' {key}")
    settings = settings.get("quantization_config") or settings
    by_target: dict[str, WeightOnly | None] = {}
    block_outputs = []
    for name, group in (settings.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            refuse(f"compressed-tensors' preset {name} given by name alone")
        method = None
        if weights := group.get("weights"):
            layout = group.get("format") or settings.get("format") or "dense"
            method = _compressed_tensors_method(weights, layout, dtype)
            block_outputs.append(_block_structure(weights)[0])
        by_target |= dict.fromkeys(group["targets"], method)
    if not (methods := [method for method in by_target.values() if method]):
        return None  # only activations or the cache are quantized, and we round neither for it
    ignored = _targets_matcher(settings.get("ignore") or ())
    # The most specific target decides: a name, then a regex, then a class.
    targets = sorted(by_target, key=lambda t: (t in ("Linear", "Embedding"), "re:" in t, t))
    matchers = [(_targets_matcher([target]), by_target[target]) for target in targets]

    def method_of(module: Module) -> WeightOnly | None:
        matching = (method for matches, method in matchers if matches(module))
        return None if ignored(module) else next(matching, None)

    block_inputs = _sizes(method.format.group_size for method in methods)
    return Quantization("compressed-tensors", method_of, block_inputs, _sizes(block_outputs))


def _compressed_tensors_method(weights: Config, layout: str, dtype: str) -> WeightOnly:
    name, packed = f"compressed-tensors' {layout}", layout == "pack-quantized"
    number, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    if layout == "mxfp4-pack-quantized":
        return WeightOnly(WeightFormat("fp4", 32, "uint8"))
    if not packed and layout not in ("float-quantized", "int-quantized", "naive-quantized"):
        refuse(f"{name} format")
    if (number, bits) not in (("int", 4), ("int", 8), ("float", 8)):
        refuse(f"{name} {number} of {bits} bits")
    if (strategy := weights.get("strategy")) not in (None, "tensor", "channel", "group", "block"):
        refuse(f"{name} by {strategy}")
    if (has_zeros := not weights.get("symmetric", True)) and number == "float":
        refuse(f"{name} floats with zero points")
    size = _group_size(_block_structure(weights)[1] or weights.get("group_size"), name)
    kind = "fp8" if number == "float" else "int4" if packed and bits == 4 else "int8"
    scattered = size and weights.get("actorder") in (True, "group", "dynamic")
    return WeightOnly(WeightFormat(kind, size, dtype, has_zeros), reordered=bool(scattered))


def _block_structure(weights: Config) -> tuple[int | None, int | None]:
    block = weights.get("block_structure") or (None, None)
    outputs, inputs = map(int, block.split("x")) if isinstance(block, str) else block
    return outputs, inputs


_READERS: dict[str, Callable[[Config, str], Quantization | None]] = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "mxfp4": _read_mxfp4,
    "awq": _read_awq,
    "gptq": _read_gptq,
}


def _group_size(size: Any, name: str) -> int | None:
    if size in (None, -1):
        return None
    if type(size) is not int or size < 1 or size % GROUP_MULTIPLE:
        refuse(f"{name} in groups of {size!r}, which is no multiple of {GROUP_MULTIPLE},")
    return size


def _sizes(sizes: Iterable[Any]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(int(size) for size in sizes if size))


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _skip_list(settings: Config) -> Callable[[Module], bool]:
    keys = "modules_to_not_convert", "ignored_layers"
    return _names_matcher([name for key in keys for name in settings.get(key) or ()])


def _names_matcher(patterns: list[str]) -> Callable[[Module], bool]:
    """Match a run of whole components anywhere in a name. Lists hold names, regexes and globs."""

    def as_regex(pattern: str) -> str:
        pattern = pattern.removeprefix("re:").removesuffix(".weight").strip(".")
        if re.fullmatch(r"[\w.]*", pattern):
            return re.escape(pattern)
        try:
            return re.compile(pattern).pattern
        except re.error:
            return fnmatch.translate(pattern)

    found = re.compile(rf"(?:^|\.)(?:{'|'.join(map(as_regex, patterns))})(?:\.|$)")
    return lambda module: bool(patterns) and any(map(found.search, module.names))


def _targets_matcher(targets: Iterable[str]) -> Callable[[Module], bool]:
    """Match as compressed-tensors does: a whole name, a class, or after "re:" a name's start."""
    exact = set(targets)
    regexes = [re.compile(target[3:]) for target in exact if target.startswith("re:")]

    def matches(module: Module) -> bool:
        kind = "Embedding" if module.role == "embedding" else "Linear"
        return not exact.isdisjoint([kind, *module.names]) or any(
            regex.match(name) for regex in regexes for name in module.names
        )

    return matches
