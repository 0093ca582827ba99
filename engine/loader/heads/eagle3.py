"""Reads an EAGLE-3 head, which is a checkpoint of its own."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...architecture.specs import Spec
from ...config import EngineConfig
from ...errors import StartupError
from ...layers.quantization.weight_only import WeightOnly
from ...models.heads.eagle3 import OFFSETS
from ...models.heads.eagle3_formats import describe_eagle3, eagle3_family
from ...models.registry import reading_config
from ...models.tensors import WeightGroup
from ..checkpoint import Checkpoint
from ..config_files import read_json
from ..download import ModelFiles, is_url
from ..quantization.config import read_quantization
from ..quantization.methods import with_stated_methods
from ..safetensors import SafetensorsReader
from ..tensor_files import SINGLE, list_tensors, read_weight_map
from .checkpoint import HeadCheckpoint, list_names, naming

_TO_SAFETENSORS = (
    'python -c "import torch, safetensors.torch as s; '
    f"s.save_file(torch.load('pytorch_model.bin', 'cpu', weights_only=True), '{SINGLE}')\""
)


class Eagle3Checkpoint(HeadCheckpoint):
    def __init__(self, own: EngineConfig, target: Checkpoint) -> None:
        self.name, self._target = f"the EAGLE-3 head {own.model}", target
        with naming(self.name), reading_config():
            if is_url(own.model):
                raise StartupError("it is not read from a bucket; give a folder or a hub id")
            self.files = ModelFiles(own)
            self._config = read_json(self.files.folder / "config.json")
            head = describe_eagle3(self._config, target.arch)
            self._family = eagle3_family(len(head.taps))
            self._stated = stated = read_quantization(self._config)
            if stated is not None:
                head = replace(head, arch=with_stated_methods(head.arch, self._family, stated))
            super().__init__(own, target, head, stated and stated.name)

    def _weight_files(self) -> list[str]:
        index = read_weight_map(self.files.folder)
        return [SINGLE] if index is None else sorted(set(index.values()))

    def _open(self) -> SafetensorsReader:
        if self._weight_files() == [SINGLE] and not (self.files.folder / SINGLE).is_file():
            raise StartupError(
                f"it has no {SINGLE}. A pytorch_model.bin is a pickle, and is not read: put it in "
                f'a folder with its config.json, give that folder as "model", and there run: '
                f"{_TO_SAFETENSORS}"
            )
        paths = self._paths()
        names = [self._family.canonical_name(name) for name in list_names(paths)]
        arch = describe_eagle3(self._config, self._target.arch, names).arch
        return _Reader(list_tensors(*paths), self._family, arch, self._stated)


class _Reader(SafetensorsReader):
    """It also reads `d2t`, the one tensor of integers that is no quantized matrix's."""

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
        ids, size = stored.read().ravel() + np.arange(spec.shape[0]), self.arch.vocab_size
        if ids.min() < 0 or ids.max() >= size or len(np.unique(ids)) < len(ids):
            raise StartupError(f"the offsets in d2t do not lead to different tokens below {size:,}")
        self._unused.discard("d2t")
        return None
