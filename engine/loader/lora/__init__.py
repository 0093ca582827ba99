"""LoRA adapters, as peft saves them, and the room that the devices keep for them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...adapter import Adapter
from ...architecture import Architecture
from ...config import EngineConfig
from ...config.lora import LoraShape
from ...errors import StartupError, nearest
from ...models.family import Family
from ...models.lora import linear_layers, rank_multiple

NO_ROOM = "the engine has no room for an adapter; start it with --enable-lora"


def lora_shape(
    config: EngineConfig, family: Family, arch: Architecture, default: Adapter | None
) -> LoraShape | None:
    """The room that the flags ask for, and that the model's `default` adapter needs besides."""
    slots, rank, modules = 0, 0, set[str]()
    if config.enable_lora or config.lora_modules:
        slots, rank = config.max_loras, config.max_lora_rank
        modules = _named_modules(config.lora_target_modules, family, arch)
    if default:
        ranks = list(_ranks(default))
        slots, rank = slots + 1, max(rank, *(own for _, own in ranks))
        modules |= {module for module, _ in ranks}
    return LoraShape(slots, rank, tuple(sorted(modules))) if slots else None


def check_fits(adapter: Adapter, lora: LoraShape | None) -> None:
    if lora is None:
        raise StartupError(NO_ROOM)
    ranks = list(_ranks(adapter))
    if (rank := max(own for _, own in ranks)) > lora.rank:
        raise StartupError(f"its rank is {rank}, and --max-lora-rank is {lora.rank}")
    if lacking := sorted({module for module, _ in ranks} - set(lora.modules)):
        raise StartupError(
            f"it adapts modules that --lora-target-modules leaves out: {', '.join(lacking)}"
        )


def _ranks(adapter: Adapter) -> Iterator[tuple[str, int]]:
    """Each module that it adapts, with the `LoraShape.rank` that this needs."""
    for group in adapter.factors.values():
        for module, factors in group.items():
            yield module, -(-factors.a.shape[-2] // rank_multiple(module))


def _named_modules(names: Sequence[str] | None, family: Family, arch: Architecture) -> set[str]:
    """Our modules whose names in transformers end in one of `names`. `None` names them all."""
    arch, by_name = replace(arch, tied_embeddings=False), dict[str, set[str]]()
    for kind in {None, *arch.layers}:
        for module in linear_layers(arch, kind):
            for stored in family.spellings(module):
                by_name.setdefault(stored.name.rpartition(".")[2], set()).add(module)
    for name in set(names or ()) - by_name.keys():
        raise StartupError(
            f"--lora-target-modules: this model has no {name!r}; {nearest(name, by_name)}"
        )
    return set().union(*(by_name[name] for name in names or by_name))
