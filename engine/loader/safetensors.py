"""Reads a Hugging Face checkpoint, one tensor at a time."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ..architecture import Architecture
from ..errors import StartupError, first_line
from ..models.family import Family
from ..models.tensors import WeightGroup, specs, weight_groups
from .locate import Location, locate

logger = logging.getLogger(__name__)

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class _StoredTensor(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


class SafetensorsReader:
    """A `Reader` that checks every name, shape and dtype up front, before it loads a tensor.

    Its `arch` is the one given, but untied if the checkpoint has a head of its own.
    """

    def __init__(self, files: list[Path], family: Family, arch: Architecture) -> None:
        self._family = family
        self._stored = {
            self._canonical_name(each.name): each for file in files for each in _list_tensors(file)
        }
        embedding, head = (
            family.spellings(module)[0].name + ".weight" for module in ("embedding", "head")
        )
        if arch.tied_embeddings and embedding not in self._stored and head in self._stored:
            self._stored[embedding] = self._stored.pop(head)  # either name may be the one saved
        if arch.tied_embeddings and head in self._stored:
            if self._repeats(head, embedding):
                del self._stored[head]
            else:
                arch = replace(arch, tied_embeddings=False)
        self.arch, unused = arch, dict(self._stored)
        for group in weight_groups(arch):
            for name in specs(arch, group.kind):
                location = self._locate(group, name)
                for stored_name in location.names:
                    self._check(stored_name, location.shape)
                    unused.pop(stored_name, None)
        if names := sorted(name for name in unused if not re.search(family.unused, name)):
            logger.warning(
                "config.json has no use for %d tensors, such as %s", len(names), names[0]
            )

    def __call__(self, group: WeightGroup) -> Iterator[tuple[str, np.ndarray]]:
        for name, spec in specs(self.arch, group.kind).items():
            yield name, self._load(self._locate(group, name)).reshape(spec.shape)

    def matrix_dtypes(self) -> set[str]:
        return {
            _DTYPES[self._stored[stored_name].dtype]
            for group in weight_groups(self.arch)
            for name, spec in specs(self.arch, group.kind).items()
            if spec.is_large
            for stored_name in self._locate(group, name).names
        }

    def _load(self, location: Location) -> np.ndarray:
        def load(stored_name: str) -> np.ndarray:
            tensor = _read(self._stored[stored_name]).reshape(location.shape)
            return (tensor.swapaxes(-1, -2) if location.transposed else tensor)[location.part]

        parts = list(map(load, location.names))
        return np.stack(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0])

    def _canonical_name(self, name: str) -> str:
        for prefix, canonical in self._family.renames.items():
            if name.startswith(prefix):
                return canonical + name.removeprefix(prefix)
        return name

    def _locate(self, group: WeightGroup, name: str) -> Location:
        places = locate(self._family, self.arch, group, name)
        return next((each for each in places if each.names[0] in self._stored), places[0])

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if (stored := self._stored.get(name)) is None:
            raise StartupError(f"the checkpoint has no tensor {name}")
        if stored.dtype not in _DTYPES:
            raise StartupError(
                f"the tensor {stored.name} is {stored.dtype}, which is not supported"
            )
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            raise StartupError(
                f"the tensor {stored.name} has shape {stored.shape}; the config says {shape}"
            )

    def _repeats(self, head: str, embedding: str) -> bool:
        for name in embedding, head:  # a type that cannot be read must be refused by name
            self._check(name, self._stored[name].shape)
        return np.array_equal(_read(self._stored[head]), _read(self._stored[embedding]))


def _list_tensors(file: Path) -> list[_StoredTensor]:
    with _opened(file) as tensors:
        views = {name: tensors.get_slice(name) for name in list(tensors.keys())}
        return [
            _StoredTensor(file, n, v.get_dtype(), tuple(v.get_shape())) for n, v in views.items()
        ]


def _read(stored: _StoredTensor) -> np.ndarray:
    # Opened for each tensor, so that the file's mapped pages do not pile up in memory.
    with _opened(stored.file) as tensors:
        return tensors.get_tensor(stored.name)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        if name := _first_truncated(file):
            raise StartupError(
                f"{file} is cut short in the tensor {name}; fetch it again"
            ) from None
        raise StartupError(f"cannot read {file}: {first_line(error)}") from None


def _first_truncated(file: Path) -> str | None:
    """The first tensor that runs past the end of the file, which safetensors does not report.

    A file is the header's length in 8 bytes, a JSON header, and then the data.
    """
    with suppress(OSError, ValueError, LookupError, TypeError), file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(header_size, 10**8)))
        ends = {name: header[name]["data_offsets"][1] for name in header if name != "__metadata__"}
        present = file.stat().st_size - stream.tell()
        return min((name for name in ends if ends[name] > present), key=ends.__getitem__)
    return None
