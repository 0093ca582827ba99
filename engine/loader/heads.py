"""Opens what drafts tokens for a model: its MTP head, an EAGLE-3 head, or a smaller model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from ..architecture.specs import Spec
from ..config import EngineConfig, Numerics
from ..distributed.sharding import can_shard_over
from ..errors import StartupError
from ..layers.quantization.weight_only import WeightOnly
from ..models.family import Family
from ..models.heads.eagle3 import OFFSETS
from ..models.heads.eagle3_formats import describe_eagle3, eagle3_family
from ..models.heads.head import HeadArchitecture
from ..models.heads.mtp import PREFIX, describe_mtp, mtp_family
from ..models.registry import reading_config
from ..models.tensors import WeightGroup, weight_groups
from .assemble import FlatModule, abstract_group, load_group
from .checkpoint import Checkpoint, agreed_quantization
from .config_files import read_json
from .download import ModelFiles, is_url
from .dummy import dummy_reader
from .quantization.config import Quantization, read_quantization
from .quantization.methods import with_int8, with_stated_methods
from .safetensors import SafetensorsReader
from .tensor_files import SINGLE, list_tensors, read_weight_map
from .vocabulary import check_same_ids

_TO_SAFETENSORS = (
    'python -c "import torch, safetensors.torch as s; '
    f"s.save_file(torch.load('pytorch_model.bin', 'cpu', weights_only=True), '{SINGLE}')\""
)


def open_head(config: EngineConfig, target: Checkpoint) -> "HeadCheckpoint":
    """Check that the `mtp` or `eagle3` head fits `target`. It fetches no weights."""
    speculation = config.speculative_config
    assert speculation is not None
    return (_MtpCheckpoint if speculation.method == "mtp" else _Eagle3Checkpoint)(config, target)


def open_draft_model(config: EngineConfig, target: Checkpoint) -> Checkpoint:
    """Check that the draft model has `target`'s token ids. It fetches no weights."""
    own = _own_config(config)
    with _naming(f"the draft model {own.model}"):
        draft = Checkpoint(own)
        check_same_ids(draft, target)
    return draft


def _own_config(config: EngineConfig) -> EngineConfig:
    """The settings of the drafter's checkpoint: of the model's, it keeps the dtype and format."""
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
def _naming(drafter: str) -> Iterator[None]:
    """Say which of the two checkpoints an error is about."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"cannot draft with {drafter}: {error}") from None


class HeadCheckpoint:
    """A head's files. Its weights are fetched only by `resolve` and `load`.

    Until then `head` is what config.json says. The tensors may show that it has embeddings of its
    own after all, or is quantized otherwise, but its taps and its state do not change.
    """

    def __init__(
        self,
        config: EngineConfig,
        target: Checkpoint,
        name: str,
        files: ModelFiles,
        stated: Quantization | None,
    ) -> None:
        self._name, self._files, self._stated = name, files, stated
        self._dummy = config.load_format == "dummy"
        self._reader: _HeadReader | None = None
        asked = agreed_quantization(_own_config(config), stated and stated.name)
        self._int8 = stated is None and "int8" in (asked, target.quantization)
        head, family = self._describe(None)
        if stated is not None:
            head = replace(head, arch=with_stated_methods(head.arch, family, stated))
        self.head = self._as_served(head)

    def bytes_to_fetch(self) -> int:
        """How much `resolve` would download, some of which may be the target's shards too."""
        return 0 if self._dummy else self._files.bytes_to_fetch(self._weight_files())

    def resolve(self) -> HeadArchitecture:
        """Fetch the weights and check them, which settles `head`."""
        if self._reader is None and not self._dummy:
            with _naming(self._name):
                self._files.fetch_weights(names := self._weight_files())
                for name in names:
                    if not (self._files.folder / name).is_file():
                        raise self._missing(name)
                files = [self._files.folder / name for name in names]
                head, family = self._describe(_list_names(files))
                self._reader = _HeadReader(files, family, head.arch, self._stated)
            self.head = self._as_served(replace(head, arch=self._reader.arch))
        return self.head

    def abstract(self, numerics: Numerics, mesh: Mesh) -> FlatModule:
        """The shapes and shardings of the `Head` that `load` gives."""
        self._check_mesh(mesh)
        return abstract_group(self.head.arch, self.head.arch.layers[0], numerics, mesh)

    def load(self, numerics: Numerics, mesh: Mesh) -> FlatModule:
        self._check_mesh(mesh)
        arch = self.resolve().arch
        read = self._reader or dummy_reader(arch, numerics.dtype, mesh)
        with _naming(self._name):
            return load_group(read, arch, weight_groups(arch)[0], numerics, mesh)

    def _check_mesh(self, mesh: Mesh) -> None:
        if not can_shard_over(arch := self.head.arch, mesh.size):
            heads, kv_heads = arch.layers[0].mixer.head_counts
            sizes = ", ".join(str(n) for n in range(1, mesh.size) if can_shard_over(arch, n))
            raise StartupError(
                f"cannot draft with {self._name}: its {heads} heads and {kv_heads} KV heads do not "
                f"divide among {mesh.size} devices; for it, --tensor-parallel-size may be {sizes}"
            )

    def _as_served(self, head: HeadArchitecture) -> HeadArchitecture:
        return replace(head, arch=with_int8(head.arch)) if self._int8 else head

    def _describe(self, stored: list[str] | None) -> tuple[HeadArchitecture, Family]:
        """`stored` has the names in the weight files, once those are at hand."""
        raise NotImplementedError

    def _weight_files(self) -> list[str]:
        raise NotImplementedError

    def _missing(self, file: str) -> StartupError:
        return StartupError(f"it has no {file}; only safetensors weights are read")


class _MtpCheckpoint(HeadCheckpoint):
    """The head is in the model's own checkpoint, or in another that `model` names."""

    def __init__(self, config: EngineConfig, target: Checkpoint) -> None:
        own, self._target = _own_config(config), target
        name = f"the MTP head of {own.model}"
        with _naming(name):
            is_apart = (own.model, own.revision or config.revision) != (
                target.model,
                config.revision,
            )
            own = replace(own, quantization=None, hf_overrides=config.hf_overrides)
            self._source = source = Checkpoint(own) if is_apart else target
            self._describe(None)
            stored = None if config.load_format == "dummy" else self._list_stored()
            # Most tools leave the head as it was, whether or not their config says so.
            is_plain = stored is not None and not any("scale" in each for each in stored)
            stated = None if is_plain else source.stated_quantization
            super().__init__(config, target, name, source.files, stated)

    def _list_stored(self) -> list[str] | None:
        """The head's tensors, if an index or a file on this machine tells of them."""
        source = self._source
        if source.is_converted or is_url(source.model):
            raise StartupError(
                'a converted checkpoint does not hold the head; give the original as "model" in '
                "--speculative-config, and only its files that hold the head are read"
            )
        if (index := read_weight_map(source.folder)) is not None:
            return _mtp_names(list(index))
        single = source.folder / SINGLE
        return _mtp_names(_list_names([single])) if single.is_file() else None

    def _describe(self, stored: list[str] | None) -> tuple[HeadArchitecture, Family]:
        if stored is not None:
            _mtp_names(stored)
        source = self._source
        with reading_config():
            head = describe_mtp(source.config, source.family, self._target.arch)
        return head, mtp_family(source.family)

    def _weight_files(self) -> list[str]:
        if (index := read_weight_map(self._source.folder)) is None:
            return [SINGLE]
        return sorted({index[name] for name in _mtp_names(list(index))})


def _mtp_names(stored: list[str]) -> list[str]:
    if not (found := [name for name in stored if name.startswith(PREFIX)]):
        raise StartupError(
            f"the checkpoint has no {PREFIX}* tensors, which tuning and quantising often drop; "
            'give one that has them as "model" in --speculative-config'
        )
    return found


class _Eagle3Checkpoint(HeadCheckpoint):
    def __init__(self, config: EngineConfig, target: Checkpoint) -> None:
        own, self._target = _own_config(config), target
        name = f"the EAGLE-3 head {own.model}"
        with _naming(name):
            if is_url(own.model):
                raise StartupError("a head is not read from a bucket; give a folder or a hub id")
            files = ModelFiles(own)
            if not (files.folder / "config.json").is_file():
                raise StartupError("it has no config.json")
            self._config = read_json(files.folder / "config.json")
            super().__init__(config, target, name, files, read_quantization(self._config))

    def _describe(self, stored: list[str] | None) -> tuple[HeadArchitecture, Family]:
        names = None if stored is None else list(map(eagle3_family().canonical_name, stored))
        with reading_config():
            head = describe_eagle3(self._config, self._target.arch, names)
        return head, eagle3_family(len(head.taps))

    def _weight_files(self) -> list[str]:
        index = read_weight_map(self._files.folder)
        return [SINGLE] if index is None else sorted(set(index.values()))

    def _missing(self, file: str) -> StartupError:
        if file != SINGLE:
            return super()._missing(file)
        return StartupError(
            f"it has no {SINGLE}. A pytorch_model.bin is a pickle, and is not read: put it in a "
            f'folder with its config.json, give that folder as "model", and there run: '
            f"{_TO_SAFETENSORS}"
        )


def _list_names(files: list[Path]) -> list[str]:
    return [tensor.name for file in files for tensor in list_tensors(file)]


class _HeadReader(SafetensorsReader):
    """It also reads EAGLE-3's `d2t`, the one tensor of integers that is no quantized matrix's."""

    def __call__(self, group: WeightGroup) -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in super().__call__(group):
            yield name, tensor.astype(np.int32) if name == OFFSETS else tensor

    def _check(self, group: WeightGroup, name: str, spec: Spec) -> WeightOnly | None:
        if name != OFFSETS:
            return super()._check(group, name, spec)
        if (stored := self._stored.get("d2t")) is None:
            raise StartupError("the checkpoint has no tensor d2t")
        stored.check_dtype("int64", "int32")
        stored.check_shape(spec.shape)
        ids, size = stored.read().ravel() + np.arange(*spec.shape), self.arch.vocab_size
        if ids.min() < 0 or ids.max() >= size or len(np.unique(ids)) < len(ids):
            raise StartupError(f"the offsets in d2t do not lead to different tokens below {size:,}")
        self._unused.discard("d2t")
        return None
