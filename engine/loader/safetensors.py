"""Reads a Hugging Face checkpoint, one module at a time."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..architecture import Architecture
from ..architecture.specs import Spec
from ..errors import StartupError
from ..layers.quantization.weight_only import WeightOnly
from ..models.family import Family
from ..models.tensors import WeightGroup, specs, weight_groups, with_methods
from .locate import Location, locate
from .quantization.config import Quantization
from .quantization.layouts import MatrixFinder, StoredMatrix, stored_names
from .quantization.methods import check_methods
from .tensor_files import FLOATS, StoredTensor

logger = logging.getLogger(__name__)

# Scales and zero points for rounding activations or the cache. We round neither by them.
_NOT_APPLIED = (
    r"[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)(_ub)?$|\.input_global_scale$"
)

Parts = dict[str, np.ndarray]
Unpacked = dict[tuple[str, WeightOnly], Parts]  # by stored name and method


class SafetensorsReader:
    """A `Reader` that checks every name, shape and dtype up front, before it loads a tensor.

    Its `arch` is the one given, but untied if the checkpoint has a head of its own, and with the
    methods that the stored tensors have.
    """

    def __init__(
        self,
        tensors: Iterable[StoredTensor],
        family: Family,
        arch: Architecture,
        quantization: Quantization | None = None,
    ) -> None:
        self._family, self._quantization = family, quantization
        self._stored = {family.canonical_name(each.name): each for each in tensors}
        self.arch = replace(arch, tied_embeddings=arch.tied_embeddings and self._drop_tied_head())
        self._unused, self._dtypes = set(self._stored), set[str]()
        self._locations = {group.layer: self._locate(group) for group in weight_groups(self.arch)}
        methods = {
            (group.layer, name): self._check(group, name, spec)
            for group in weight_groups(self.arch)
            for name, spec in specs(self.arch, group.kind).items()
        }
        self._methods = {key: method for key, method in methods.items() if method}
        self.arch = check_methods(
            with_methods(self.arch, lambda at, module, _: methods[at.layer, f"{module}.weight"])
        )
        if names := sorted(filter(self._matters, self._unused)):
            self._report_unused(names)

    def __call__(self, group: WeightGroup) -> Iterator[tuple[str, Any]]:
        fused: Unpacked = {}
        for name, spec in specs(self.arch, group.kind).items():
            location = self._locations[group.layer][name]
            if (method := self._methods.get((group.layer, name))) is None:
                yield name, self._load(location, spec)
            elif spec.is_large:
                parts = self._load_quantized(location, method, fused)
                for part, declared in method.parts(spec).items():
                    tensor = parts.pop(part).reshape(declared.spec.shape)
                    yield name.removesuffix("weight") + part, tensor
            else:  # such as a router, which is always held in float32
                parts = self._load_quantized(location, method, fused)
                yield name, method.widen(parts).reshape(spec.shape)

    def matrix_dtypes(self) -> set[str]:
        """Those of the matrices that are not quantized."""
        return set(self._dtypes)

    def _report_unused(self, names: list[str]) -> None:
        logger.warning("config.json has no use for %d tensors, such as %s", len(names), names[0])

    def _load(self, location: Location, spec: Spec) -> Any:
        def view(stored_name: str) -> Parts:
            tensor = self._stored[stored_name].mapped().reshape(location.shape)
            tensor = tensor.swapaxes(-1, -2) if location.transposed else tensor
            return {"weight": tensor[location.part]}

        return _stack(map(view, location.names), len(location.names))["weight"].reshape(spec.shape)

    def _load_quantized(self, location: Location, method: WeightOnly, fused: Unpacked) -> Parts:
        """`fused` keeps the last matrix read if it is fused, for the modules that follow in it."""
        is_fused = any(isinstance(index, np.ndarray) for index in location.part)

        def load(matrix: StoredMatrix | None) -> Parts:
            assert matrix is not None
            if (parts := fused.get((matrix.name, method))) is None:
                fused.clear()
                parts = matrix.read(method)
            if is_fused:
                fused[matrix.name, method] = parts
            return {name: x if name == "order" else x[location.part] for name, x in parts.items()}

        experts = self._find_quantized(location)
        if len(experts) == 1:  # it is already a copy of the file's
            return {name: np.ascontiguousarray(x) for name, x in load(experts[0]).items()}
        return _stack(map(load, experts), len(experts))

    def _locate(self, group: WeightGroup) -> dict[str, Location]:
        return {
            name: next((each for each in places if self._present(each.names[0])), places[0])
            for name, places in locate(self._family, self.arch, group).items()
        }

    def _present(self, name: str) -> list[str]:
        """The stored tensors that stand for the tensor `name`, were it quantized or not."""
        return [each for each in stored_names(name) if each in self._stored]

    def _find_quantized(self, location: Location) -> list[StoredMatrix | None]:
        if self._quantization is None or len(shape := location.viewed_shape) < 2:
            return [None] * len(location.names)
        return [
            MatrixFinder(self._stored, self._quantization, name, shape, location.transposed).find()
            for name in location.names
        ]

    def _check(self, group: WeightGroup, name: str, spec: Spec) -> WeightOnly | None:
        """Check what the checkpoint has for one of our tensors. Returns its method, if any."""
        location = self._locations[group.layer][name]
        matrices = self._find_quantized(location)
        if not any(matrices):
            for stored_name in location.names:
                stored = self._floats(stored_name)
                stored.check_shape(location.shape)
                self._unused.discard(stored_name)
                self._dtypes |= {stored.dtype} if spec.is_large else set()
            return None
        formats = {matrix and matrix.format for matrix in matrices}
        if len(formats) > 1:
            raise StartupError(
                f"{location.names[0]} and the other experts beside it are not all quantised in "
                "the same way, which is not supported"
            )
        if location.part[-1] != slice(None):
            raise StartupError(f"{location.names[0]} is quantised, which is not supported for it")
        for stored_name in location.names:
            self._unused.difference_update(stored_names(stored_name))
        # One expert may need no zero points by chance, as one with no weights but zeros does.
        methods = [matrix.method() for matrix in matrices if matrix]
        return max(methods, key=lambda method: (method.reordered, method.format.has_zeros))

    def _floats(self, name: str) -> StoredTensor:
        if (stored := self._stored.get(name)) is None:
            raise StartupError(f"the checkpoint has no tensor {name}")
        stored.check_dtype(*FLOATS)
        return stored

    def _drop_tied_head(self) -> bool:
        """Leave tied embeddings under their own name alone. Returns False if the head differs."""
        embedding, head = (
            self._family.spellings(module)[0].name + ".weight" for module in ("embedding", "head")
        )
        heads, embeddings = self._present(head), self._present(embedding)
        if heads == [head] and not embeddings:  # either name may be the one saved
            self._stored[embedding] = self._stored.pop(head)
        elif heads == [head] and embeddings == [embedding]:
            if not self._floats(head).equals(self._floats(embedding)):
                return False
            del self._stored[head]
        return not self._present(head)

    def _matters(self, name: str) -> bool:
        """Whether leaving out this tensor deserves a warning."""
        stored = self._stored[name]
        expected = self._family.unused.replace("{layers}", str(len(self.arch.layers)))
        if re.search(expected, name) or re.search(_NOT_APPLIED, name):
            return False
        if self._quantization and name.endswith(".bias") and stored.dtype in FLOATS:
            return bool(stored.read().any())  # AutoGPTQ gives every matrix a bias, of zeros
        return True


def _stack(experts: Iterator[Parts], count: int) -> Parts:
    """Copy each expert into place as it is read, so that they are never all held twice."""
    stacked: Parts = {}
    for index, parts in enumerate(experts):
        for name, tensor in parts.items():
            if index == 0:
                stacked[name] = np.empty((count, *tensor.shape), tensor.dtype)
            stacked[name][index] = tensor
    return stacked
