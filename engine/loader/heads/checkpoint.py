"""What the checkpoints of all heads have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from jax.sharding import Mesh

from ...config import EngineConfig, Numerics
from ...distributed.sharding import can_shard_over
from ...errors import StartupError
from ...models.heads.head import HeadArchitecture
from ...models.tensors import weight_groups
from ..assemble import FlatModule, abstract_group, load_group
from ..checkpoint import Checkpoint, agreed_quantization
from ..download import ModelFiles
from ..dummy import dummy_reader
from ..orbax import OrbaxReader
from ..quantization.methods import with_int8
from ..safetensors import SafetensorsReader
from ..tensor_files import list_tensors


def drafter_config(config: EngineConfig) -> EngineConfig:
    """The settings of the drafter's checkpoint. Of the model's, it keeps the dtype and format."""
    speculation = config.speculative_config
    assert speculation is not None
    return EngineConfig(
        model=speculation.model or config.model,
        revision=speculation.revision,
        quantization=speculation.quantization,
        dtype=config.dtype,
        load_format=config.load_format,
    )


@contextmanager
def naming(drafter: str) -> Iterator[None]:
    """Say that an error is about the drafter's checkpoint, and not the target's."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"cannot draft with {drafter}: {error}") from None


def list_names(files: list[Path]) -> list[str]:
    return [tensor.name for tensor in list_tensors(*files)]


def _unadapted(numerics: Numerics) -> Numerics:
    """Adapters are for the model's layers, so a head keeps no room for them."""
    return replace(numerics, lora=None)


class HeadCheckpoint:
    """A head's files. Its weights are fetched only by `resolve`, `reader` and `load`.

    Until then `head` is what config.json says. The tensors may show that it has embeddings of its
    own after all, or is quantized otherwise, but its taps and its state do not change.
    """

    name: str  # for messages
    files: ModelFiles

    def __init__(
        self, own: EngineConfig, target: Checkpoint, head: HeadArchitecture, stored: str | None
    ) -> None:
        """`stored` names the quantization in its files. A head of floats follows an int8 target."""
        asked = agreed_quantization(own, stored)
        self._int8 = stored is None and "int8" in (asked, target.quantization)
        self._dummy = own.load_format == "dummy"
        self._reader: SafetensorsReader | OrbaxReader | None = None
        self.head = replace(head, arch=with_int8(head.arch)) if self._int8 else head

    def bytes_to_fetch(self) -> int:
        """How much `resolve` would download, some of which may be the target's shards too."""
        return 0 if self._dummy else self.files.bytes_to_fetch(self._weight_files())

    def resolve(self) -> HeadArchitecture:
        """Fetch the weights and check them, which settles `head`."""
        if not self._dummy:
            self.reader()
        return self.head

    def reader(self) -> SafetensorsReader | OrbaxReader:
        if self._reader is None:
            with naming(self.name):
                self.files.fetch_weights(self._weight_files())
                self._reader = self._open()
            arch = self._reader.arch
            self.head = replace(self.head, arch=with_int8(arch) if self._int8 else arch)
        return self._reader

    def abstract(self, numerics: Numerics, mesh: Mesh) -> FlatModule:
        """The shapes and shardings of the `Head` that `load` gives."""
        self._check_mesh(mesh)
        return abstract_group(self.head.arch, self.head.arch.layers[0], _unadapted(numerics), mesh)

    def load(self, numerics: Numerics, mesh: Mesh) -> FlatModule:
        self._check_mesh(mesh)
        arch = self.resolve().arch
        read = dummy_reader(arch, numerics.dtype, mesh) if self._dummy else self.reader()
        with naming(self.name):
            return load_group(read, arch, weight_groups(arch)[0], _unadapted(numerics), mesh)

    def _check_mesh(self, mesh: Mesh) -> None:
        if not can_shard_over(arch := self.head.arch, mesh.size):
            heads, kv_heads = arch.layers[0].mixer.head_counts
            sizes = ", ".join(str(n) for n in range(1, mesh.size) if can_shard_over(arch, n))
            raise StartupError(
                f"cannot draft with {self.name}: its {heads} heads and {kv_heads} KV heads do not "
                f"divide among {mesh.size} devices; for it, --tensor-parallel-size may be {sizes}"
            )

    def _paths(self) -> list[Path]:
        """The safetensors files, once they are fetched."""
        for name in (names := self._weight_files()):
            if not (self.files.folder / name).is_file():
                raise StartupError(f"it has no {name}; only safetensors weights are read")
        return [self.files.folder / name for name in names]

    def _weight_files(self) -> list[str]:
        raise NotImplementedError

    def _open(self) -> SafetensorsReader | OrbaxReader:
        raise NotImplementedError
