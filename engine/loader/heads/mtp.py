"""Finds an MTP head in a model's checkpoint: among its safetensors, or as `convert` keeps it."""

import logging
from dataclasses import replace

from ...config import EngineConfig
from ...errors import StartupError
from ...models.heads.head import HeadArchitecture
from ...models.heads.mtp import PREFIX, describe_mtp, mtp_family
from ...models.registry import reading_config
from ...models.tensors import DRAFT_HEAD
from ..checkpoint import Checkpoint
from ..download import is_url
from ..manifest import MANIFEST, WEIGHTS, Manifest
from ..orbax import OrbaxReader
from ..quantization.methods import with_converted_methods, with_stated_methods
from ..safetensors import SafetensorsReader
from ..tensor_files import SINGLE, list_tensors, read_weight_map
from .checkpoint import HeadCheckpoint, drafter_config, list_names, naming

logger = logging.getLogger(__name__)

_NAME = "the MTP head of {}"
_ELSEWHERE = 'give a checkpoint that has the head as "model" in --speculative-config'


def open_mtp(config: EngineConfig, target: Checkpoint) -> HeadCheckpoint:
    """The head is in the target's checkpoint, unless the settings name another."""
    own, source = drafter_config(config), target
    with naming(_NAME.format(own.model)):
        if own.model != config.model or own.revision not in (None, config.revision):
            source = Checkpoint(replace(own, quantization=None, hf_overrides=config.hf_overrides))
        return _open(own, source, target)


def find_mtp(source: Checkpoint) -> HeadCheckpoint | None:
    """For `convert`: the checkpoint's own head, resolved, if it has one that can be served.

    It comes after `source.reader()`, so that the weights are at hand.
    """
    if source.manifest is not None:
        has_head = source.manifest.mtp_methods is not None
    else:
        stored = read_weight_map(source.folder) or list_names([source.folder / SINGLE])
        has_head = any(name.startswith(PREFIX) for name in stored)
    if not has_head:
        return None
    try:
        found = _open(EngineConfig(model=source.model), source, source)
        found.resolve()
    except StartupError as error:
        logger.warning("The MTP head is left out: %s", error)
        return None
    return found


def _open(own: EngineConfig, source: Checkpoint, target: Checkpoint) -> HeadCheckpoint:
    with reading_config():
        head = describe_mtp(source.config, source.family, target.arch)
    return (_Safetensors if source.manifest is None else _Converted)(own, source, target, head)


class _Safetensors(HeadCheckpoint):
    """Only the shards that hold the head are fetched."""

    def __init__(
        self, own: EngineConfig, source: Checkpoint, target: Checkpoint, head: HeadArchitecture
    ) -> None:
        self.name, self.files = _NAME.format(source.model), source.files
        self._family, self._arch = mtp_family(source.family), head.arch
        names = None if own.load_format == "dummy" else self._list_stored()
        # Most tools that quantize leave the head as it was, whether or not their config says so.
        is_plain = names is not None and not any("scale" in name for name in names)
        self._stated = stated = None if is_plain else source.stated_quantization
        if stated is not None:
            head = replace(head, arch=with_stated_methods(head.arch, self._family, stated))
        super().__init__(own, target, head, stated and stated.name)

    def _list_stored(self) -> list[str] | None:
        """The head's tensors, if an index or a file on this machine tells of them."""
        if is_url(self.files.model):
            raise StartupError(f"it has no {MANIFEST}; see `tokenloom convert`")
        if (index := read_weight_map(self.files.folder)) is not None:
            return _own_names(list(index))
        single = self.files.folder / SINGLE
        return _own_names(list_names([single])) if single.is_file() else None

    def _weight_files(self) -> list[str]:
        if (index := read_weight_map(self.files.folder)) is None:
            return [SINGLE]
        return sorted({index[name] for name in _own_names(list(index))})

    def _open(self) -> SafetensorsReader:
        self._list_stored()  # a single file may have been fetched only now
        return SafetensorsReader(
            list_tensors(*self._paths()), self._family, self._arch, self._stated
        )


def _own_names(stored: list[str]) -> list[str]:
    if not (found := [name for name in stored if name.startswith(PREFIX)]):
        raise StartupError(
            f"it has no {PREFIX}* tensors, which tuning and quantising often drop; {_ELSEWHERE}"
        )
    return found


class _Converted(HeadCheckpoint):
    def __init__(
        self, own: EngineConfig, source: Checkpoint, target: Checkpoint, head: HeadArchitecture
    ) -> None:
        self.name, self.files = _NAME.format(source.model), source.files
        assert source.manifest is not None
        methods, stored = source.manifest.mtp_methods, source.manifest.quantization
        if methods is None and own.load_format != "dummy":
            raise StartupError(
                f"it was converted without its head; convert the original again, or {_ELSEWHERE}"
            )
        stored = stored if methods or stored == "int8" else None
        self._manifest, self._arch = Manifest(None, stored, methods or ()), head.arch
        head = replace(head, arch=with_converted_methods(head.arch, self._manifest))
        super().__init__(own, target, head, stored)

    def _weight_files(self) -> list[str]:
        return [f"{WEIGHTS}/{DRAFT_HEAD}/*"]

    def _open(self) -> OrbaxReader:
        from etils import epath

        return OrbaxReader(epath.Path(self.files.root) / WEIGHTS, self._arch, self._manifest)
