"""Reads the tensors that peft saves, as factors of our own modules."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...adapter import Adapter, Factors
from ...architecture import Architecture
from ...architecture.specs import Spec
from ...errors import StartupError
from ...models.family import Family
from ...models.lora import linear_layers
from ...models.tensors import weight_groups
from ..config_files import ADAPTER_WEIGHTS
from ..locate import Location, locate
from ..tensor_files import FLOATS, StoredTensor, list_tensors
from .options import AdapterOptions

logger = logging.getLogger(__name__)

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<part>[AB])(\.weight)?")
_WRAPPED = ".base_layer"  # peft puts this in a name for each adapter that is wrapped round it

# Gives the base model's "embedding" or "head" as floats, or None if they cannot be had.
ReadBase = Callable[[str], np.ndarray | None]


class _Pair(NamedTuple):
    module: str  # as peft names it, for `alpha_pattern`
    a: StoredTensor
    b: StoredTensor


def read_adapter(folder: Path, family: Family, arch: Architecture, read_base: ReadBase) -> Adapter:
    options = AdapterOptions(folder)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise StartupError(f"it has no {ADAPTER_WEIGHTS}; only safetensors weights are read")
    return _AdapterReader(folder, options, family, arch).read(read_base)


class _AdapterReader:
    def __init__(
        self, folder: Path, options: AdapterOptions, family: Family, arch: Architecture
    ) -> None:
        # An adapter for the head is separate, even where the head is tied.
        self._family, self._arch = family, replace(arch, tied_embeddings=False)
        self._options = options
        self._unused = {
            family.canonical_name(tensor.name.removeprefix(_PREFIX)): tensor
            for tensor in list_tensors(folder / ADAPTER_WEIGHTS)
        }
        self._names = {
            (found["module"], found["part"]): name
            for name in self._unused
            if (found := _FACTOR.fullmatch(name))
        }
        self._stored = dict(self._unused)

    def read(self, read_base: ReadBase) -> Adapter:
        factors: dict[int | None, dict[str, Factors]] = {}
        for group in weight_groups(self._arch):
            places = locate(self._family, self._arch, group)
            for module, spec in linear_layers(self._arch, group.kind).items():
                if found := self._factors(places[f"{module}.weight"], module, spec):
                    factors.setdefault(group.layer, {})[module] = found
        self._check_copies(read_base)
        expected = self._family.unused.replace("{layers}", str(len(self._arch.layers)))
        for name, tensor in self._unused.items():
            if not re.search(expected, _FACTOR.sub(r"\g<module>.weight", name)):
                raise StartupError(_explain_unused(tensor.name))
        if not factors:
            raise StartupError("it has no factors for any layer of this model")
        return Adapter(factors)

    def _factors(self, places: list[Location], module: str, spec: Spec) -> Factors | None:
        for location in places:
            if module == "embedding":
                location = location._replace(shape=spec.shape)
            elif module == "shared_router":
                location = location._replace(shape=spec.shape, part=(slice(None),) * 2)
            if len(location.shape) == 3:
                found = self._stacked(location)
            else:
                each = [self._matrix(name, location) for name in location.names]
                found = _stack(each) if len(spec.shape) == 3 else each[0]
            if found:  # a stored matrix may hold several of ours
                outputs, inputs = location.part[-2:]
                return Factors(found.a[..., inputs], found.b[..., outputs, :])
        return None

    def _matrix(self, name: str, location: Location) -> Factors | None:
        if (pair := self._pair(name.removesuffix(".weight"))) is None:
            return None
        outputs, inputs = location.viewed_shape
        rank = max(pair.a.shape[:1], default=0)
        a, b = self._values(pair.a, (rank, inputs)), self._values(pair.b, (outputs, rank))
        return Factors(a, b * self._options.scale(pair.module, rank))

    def _stacked(self, location: Location) -> Factors | None:
        """The experts are one parameter. peft names its factors only by the module that holds it.

        So the two parameters of that module are told apart by their shapes.
        """
        holder, _, parameter = location.names[0].rpartition(".")
        experts, outputs, inputs = location.viewed_shape
        for pair in filter(None, (self._pair(holder), self._pair(holder + _WRAPPED))):
            if (pair.b.shape[:1], pair.a.shape[1:]) == ((outputs,), (inputs,)):
                rank = pair.a.shape[0] // experts
                a = self._values(pair.a, (experts * rank, inputs)).reshape(experts, rank, inputs)
                b = self._values(pair.b, (outputs, rank * experts)).reshape(outputs, rank, experts)
                name = f"{pair.module.removesuffix(_WRAPPED)}.{parameter}"
                return Factors(a, b.transpose(2, 0, 1) * self._options.scale(name, rank))
        return None

    def _pair(self, module: str) -> _Pair | None:
        if not all(names := [self._names.get((module, part), "") for part in "AB"]):
            return None
        a, b = (self._stored[name] for name in names)
        return _Pair(_FACTOR.sub(r"\g<module>", a.name.removeprefix(_PREFIX)), a, b)

    def _values(self, tensor: StoredTensor, shape: tuple[int, int]) -> np.ndarray:
        tensor.check_dtype(*FLOATS)
        if tensor.shape != shape or 0 in shape:
            raise StartupError(
                f"the tensor {tensor.name} has shape {tensor.shape}, where this model needs "
                f"{shape}; was it trained for another?"
            )
        if not np.isfinite(values := tensor.mapped().astype(np.float32)).all():
            raise StartupError(f"the tensor {tensor.name} holds NaN or infinity")
        self._unused.pop(self._family.canonical_name(tensor.name.removeprefix(_PREFIX)), None)
        return values

    def _check_copies(self, read_base: ReadBase) -> None:
        """peft saves the embeddings and the head that it adapts. They must be the base's."""
        shape = self._arch.vocab_size, self._arch.hidden_size
        for module in "embedding", "head":
            name = self._family.spellings(module)[0].name
            for each in f"{name}{_WRAPPED}.weight", f"{name}.weight":
                if (copy := self._unused.pop(each, None)) is None:
                    continue
                copy.check_dtype(*FLOATS)
                base = read_base(module) if copy.shape == shape else None
                if copy.shape != shape or not (base is None or _is_close(copy.mapped(), base)):
                    raise StartupError(
                        f"{copy.name} differs from the base model's, and an adapter cannot replace "
                        "a tensor (save_embedding_layers); merge it into its base, and serve that"
                    )
                if base is None:
                    logger.warning(
                        "The adapter's %s is not applied, and cannot be compared with the base's",
                        copy.name,
                    )


def _stack(experts: list[Factors | None]) -> Factors | None:
    """Zeros stand for the experts and the ranks that have no factors."""
    if not (given := [each for each in experts if each]):
        return None
    rank = max(len(each.a) for each in given)
    a = np.zeros((len(experts), rank, given[0].a.shape[1]), np.float32)
    b = np.zeros((len(experts), len(given[0].b), rank), np.float32)
    for index, each in enumerate(experts):
        if each:
            a[index, : len(each.a)], b[index, :, : len(each.a)] = each
    return Factors(a, b)


def _is_close(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether they are equal but for a rounding to 16 bits. Rows go a few at a time."""
    blocks = (slice(start, start + 4096) for start in range(0, len(x), 4096))
    return all(
        np.allclose(x[rows].astype(np.float32), y[rows].astype(np.float32), 2**-7, 1e-6)
        for rows in blocks
    )


def _explain_unused(name: str) -> str:
    if name.endswith(".bias"):
        return f"it trains biases, such as {name}, and bias other than 'none' is not supported"
    return f"the tensor {name} fits no linear layer of this model"
