"""Opens the weights of an update, and checks that they fit the model that is being served."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from jax.sharding import Mesh

from ..adapter import Adapter
from ..architecture import Architecture
from ..config import EngineConfig
from ..errors import StartupError
from ..models.tensors import with_methods
from .arrays import ArrayReader
from .assemble import Reader
from .checkpoint import Checkpoint
from .lora import check_fits
from .lora.reader import ReadBase


class WeightSource(NamedTuple):
    read: Reader
    path: str | None = None  # `None` for arrays in memory
    adapter: Adapter | None = None  # the one that is saved with them
    read_table: ReadBase = lambda _: None  # arrays are not kept


def open_update(
    source: str | Mapping[str, Any],
    config: EngineConfig,
    served: Checkpoint,
    mesh: Mesh,
) -> WeightSource:
    """Checks every name, shape and dtype, and reads no tensor. Raises `StartupError`."""
    if isinstance(source, Mapping):
        if served.quantization not in (None, "int8"):
            raise StartupError(
                f"the model is quantised with {served.quantization}, to which arrays cannot be "
                "rounded; give a checkpoint of that kind"
            )
        reader = ArrayReader(source, served.family, _unquantized(served.arch), mesh)
        _check_same_model(reader.arch, served.arch)
        return WeightSource(reader)
    own = {"revision": None, "architecture": None, "load_format": "auto"}
    int8 = "int8" if served.quantization == "int8" else None
    checkpoint = Checkpoint(replace(config, model=source, quantization=int8, **own))
    if checkpoint.quantization != served.quantization:
        kinds = (each.quantization or "floats" for each in (checkpoint, served))
        raise StartupError("its weights are {}, and those that are served are {}".format(*kinds))
    # config.json alone may tie a head that the weights untie.
    stated = replace(checkpoint.arch, tied_embeddings=served.arch.tied_embeddings)
    _check_same_model(stated, served.arch)
    reader = checkpoint.reader()
    _check_same_model(checkpoint.arch, served.arch)
    if checkpoint.arch != served.arch:
        raise StartupError("its modules are not quantised as those that are served")
    reader.matrix_dtypes()  # a converted checkpoint's groups are checked only on demand
    if adapter := checkpoint.adapter:
        check_fits(adapter, served.lora)
    return WeightSource(reader, source, adapter, checkpoint.read_table)


def _unquantized(arch: Architecture) -> Architecture:
    return with_methods(arch, lambda *_: None)


def _check_same_model(new: Architecture, served: Architecture) -> None:
    new, served = _unquantized(new), _unquantized(served)
    if new.tied_embeddings != served.tied_embeddings:
        raise StartupError(
            "the served model ties its head to its embeddings, but this head differs from them"
            if served.tied_embeddings
            else "it ties its head to its embeddings, which the served model does not"
        )
    for name in (field.name for field in fields(served)):
        ours, theirs = getattr(served, name), getattr(new, name)
        if ours != theirs:
            values = "" if name == "layers" else f" ({theirs!r}, not {ours!r})"
            raise StartupError(f"its config.json is another model's: it differs in {name}{values}")
