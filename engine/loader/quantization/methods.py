"""Gives each module of an architecture its method: by the flag, config.json or a manifest."""

from dataclasses import asdict, replace
from typing import Any

from ...architecture import Architecture
from ...architecture.specs import Spec
from ...errors import StartupError
from ...kernels.quantized import WeightFormat
from ...layers.quantization.int8 import Int8
from ...layers.quantization.method import Method, is_embedding
from ...layers.quantization.weight_only import WeightOnly
from ...models.family import Family
from ...models.tensors import WeightGroup, methods_of, specs, weight_groups, with_methods
from ..manifest import MANIFEST, Manifest
from .config import Module, Quantization


def with_int8(arch: Architecture) -> Architecture:
    return with_methods(arch, lambda group, module, spec: Int8())


def with_stated_methods(
    arch: Architecture, family: Family, quantization: Quantization
) -> Architecture:
    def choose(group: WeightGroup, module: str, spec: Spec) -> Method | None:
        method = quantization.method_of(_describe(family, group, module, spec))
        if method and any(each.all_layers_along == 1 for each in family.spellings(module)):
            raise StartupError(f"a quantised {module} table is not supported")
        if method is None or method.format.groups(spec.shape[-1]) > 1:
            return method
        return WeightOnly(replace(method.format, group_size=None))

    return check_methods(with_methods(arch, choose))


def _describe(family: Family, group: WeightGroup, module: str, spec: Spec) -> Module:
    """The first expert stands for all. Each name also comes with every prefix that it may have."""
    names = [each.name.format(layer=group.layer, expert=0) for each in family.spellings(module)]
    names += [
        prefix + name.removeprefix(canonical)
        for name in names
        for prefix, canonical in family.renames.items()
        if name.startswith(canonical)
    ]
    if is_embedding(module) or module == "head":
        return Module(names, "head" if module == "head" else "embedding")
    return Module(names, "expert" if spec.axes[0] == "experts" else "linear")


def list_methods(arch: Architecture) -> list[dict[str, Any]]:
    """A manifest's `methods`: each weight-only method, with the modules that have it."""
    modules: dict[WeightOnly, list[str]] = {}
    for group in weight_groups(arch):
        for module, method in methods_of(arch, group.kind).items():
            if isinstance(method, WeightOnly):
                modules.setdefault(method, []).append(f"{group.name}/{module}")
    return [
        asdict(method.format) | {"reordered": method.reordered, "modules": names}
        for method, names in modules.items()
    ]


def with_converted_methods(arch: Architecture, manifest: Manifest) -> Architecture:
    if manifest.quantization == "int8":
        return with_int8(arch)
    methods = {}
    try:
        for entry in map(dict, manifest.methods):
            modules, reordered = entry.pop("modules"), bool(entry.pop("reordered"))
            methods |= dict.fromkeys(modules, WeightOnly(WeightFormat(**entry), reordered))
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"{MANIFEST}: methods cannot be used: {error!r}") from None
    return check_methods(
        with_methods(arch, lambda group, module, _: methods.get(f"{group.name}/{module}"))
    )


def check_methods(arch: Architecture) -> Architecture:
    """Refuse what no product can run. Returns `arch`."""
    for group in weight_groups(arch):
        methods, by_axes = methods_of(arch, group.kind), {}
        for name, spec in specs(arch, group.kind).items() if methods else ():
            module = name.removesuffix(".weight")
            method, stacked = methods.get(module), spec.is_large and spec.axes[0] == "experts"
            if getattr(method, "reordered", False) and (stacked or is_embedding(module)):
                raise StartupError(
                    f"{'experts' if stacked else 'embeddings'} quantised in activation order "
                    "(desc_act, or actorder: group) are not supported"
                )
            if stacked and by_axes.setdefault(spec.axes, method) != method:
                raise StartupError(
                    f"the experts' gate and up projections in layer {group.layer} are quantised "
                    "in different ways, which is not supported"
                )
    return arch
