"""Reads what a model's files say: its architecture, its end tokens and its weights' format."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..adapter import Adapter
from ..architecture import Architecture
from ..config import EngineConfig
from ..config.lora import LoraShape
from ..errors import StartupError
from ..models.registry import identify
from ..models.tensors import weight_groups
from .config_files import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    override_config,
    parse_json,
    read_end_tokens,
    read_json,
)
from .download import ModelFiles, is_url
from .lora import NO_ROOM, check_fits, lora_shape
from .lora.options import AdapterOptions
from .lora.reader import ReadBase, read_adapter
from .manifest import MANIFEST, UNFINISHED, WEIGHTS, Manifest
from .orbax import OrbaxReader
from .quantization.config import read_quantization, refuse
from .quantization.methods import with_converted_methods, with_int8, with_stated_methods
from .safetensors import SafetensorsReader
from .tensor_files import FLOATS, SINGLE, list_tensors, read_weight_map

logger = logging.getLogger(__name__)

_MODELOPT = "hf_quant_config.json"  # its older releases do not mention themselves in config.json


class Checkpoint:
    """A model's files, either as Hugging Face saves them or as `tokenloom convert` does.

    `folder` is on this machine, and holds at least the config and tokenizer files. The weights are
    fetched only by `reader`, so that a model we cannot serve is refused before their download.
    Only then can `arch` turn out to be untied, or its modules to be quantized, in another way than
    config.json says.

    As in transformers, an adapter's folder stands for its base model with that adapter, and so does
    a local folder that holds both.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config, self.files = config, ModelFiles(config)
        self.adapter_files = self.files if (self.files.folder / ADAPTER_CONFIG).is_file() else None
        if files := self.adapter_files:
            with _naming_adapter(files.model):
                options = AdapterOptions(files.folder)
                if files.on_hub or not (files.folder / "config.json").is_file():
                    base, revision = options.base
                    self.files = ModelFiles(
                        config := replace(config, model=base, revision=revision)
                    )
        self.model, self.folder = config.model, self.files.folder
        if (self.folder / UNFINISHED).exists():
            raise StartupError(f"{self.model} is a convert that did not finish; convert it again")
        self.manifest = None
        if (self.folder / MANIFEST).is_file():
            content = read_json(self.folder / MANIFEST)
            self.manifest = Manifest.from_json(content, f"{self.model}/{MANIFEST}")
        if not (self.folder / "config.json").is_file():
            raise StartupError(f"{self.model} has no config.json, so it is not a model")
        self.config = read_json(self.folder / "config.json")
        if isinstance(overrides := config.hf_overrides, str):
            overrides = parse_json(overrides, "--hf-overrides")
        self.config = override_config(self.config, overrides or {})
        self.family, arch = identify(self.config)
        if self.manifest is not None:
            stated, stored = None, self.manifest
            arch = with_converted_methods(arch, stored)
        else:
            stated = read_quantization(self.config)
            if (self.folder / _MODELOPT).is_file() and stated is None:
                refuse(f"modelopt ({_MODELOPT})")
            stored = Manifest(None, stated and stated.name)
            arch = with_stated_methods(arch, self.family, stated) if stated else arch
        self.stated_quantization = stated
        self.dtype = stored.dtype if config.dtype == "auto" else config.dtype
        self.quantization = agreed_quantization(config, stored.quantization)
        self.arch = self._as_served(arch)
        self._dummy = config.load_format == "dummy"
        self._reader: SafetensorsReader | OrbaxReader | None = None

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter that brings a tokenizer was trained with that one, and its chat template."""
        own = self.adapter_files and self.adapter_files.folder
        return own if own and (own / "tokenizer_config.json").is_file() else self.folder

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """The adapter that is part of the model. It serves the requests that name no other."""
        if (files := self.adapter_files) is None:
            return None
        with _naming_adapter(files.model):
            return read_adapter(files.folder, self.family, self.arch, self.read_table)

    @functools.cached_property
    def lora(self) -> LoraShape | None:
        return lora_shape(self._config, self.family, self.arch, self.adapter)

    def open_adapter(self, path: str, read_table: ReadBase | None = None) -> Adapter:
        """Reads another adapter, from a folder or the hub. `read_table` is a later update's."""
        with _naming_adapter(path):
            if self.lora is None:
                raise StartupError(NO_ROOM)
            files = ModelFiles(EngineConfig(model=path))
            read_table = read_table or self.read_table
            adapter = read_adapter(files.folder, self.family, self.arch, read_table)
            check_fits(adapter, self.lora)
        return adapter

    def read_table(self, module: str) -> np.ndarray | None:
        """The embeddings or the head, if they are stored as floats and can still be read."""
        if self._dummy:
            return None
        reader = self.reader()
        try:
            tensors = dict(reader(weight_groups(self.arch)[0]))
        except StartupError:  # a trainer deletes its old checkpoints
            return None
        table = tensors.get(f"{module}.weight", tensors["embedding.weight"])
        return table if table.dtype.name in FLOATS else None

    def end_token_ids(self) -> set[int]:
        """The `eos_token_id` values of config.json and generation_config.json together."""
        found = read_end_tokens(self.config, "config.json")
        found |= read_end_tokens(self.config.get("text_config") or {}, "config.json")
        if (path := self.folder / GENERATION_CONFIG).is_file():
            found |= read_end_tokens(read_json(path), str(path))
        return found

    def stored_dtype(self) -> str:
        """The narrowest dtype that holds every matrix of floats. This downloads the weights."""
        found = {"float32"} if self._dummy else self.reader().matrix_dtypes()
        return found.pop() if len(found) == 1 else "float32"

    def reader(self) -> SafetensorsReader | OrbaxReader:
        self._reader = self._reader or self._open()
        if self._reader.arch.tied_embeddings != self.arch.tied_embeddings:
            logger.warning(
                "config.json ties the LM head to the embeddings, but the checkpoint has a head "
                "that differs from them. As in transformers, that head is used."
            )
        self.arch = self._as_served(self._reader.arch)
        return self._reader

    def _as_served(self, stored: Architecture) -> Architecture:
        return with_int8(stored) if self.quantization == "int8" else stored

    def bytes_to_fetch(self) -> int:
        """How much `reader` would download."""
        return self.files.bytes_to_fetch(self._weight_files())

    def _open(self) -> SafetensorsReader | OrbaxReader:
        if self.manifest is None and is_url(self.model):
            raise StartupError(f"{self.model} has no {MANIFEST}; see `tokenloom convert`")
        self.files.fetch_weights(names := self._weight_files())
        if self.manifest is not None:
            from etils import epath

            weights = epath.Path(self.files.root) / WEIGHTS
            return OrbaxReader(weights, self.arch, self.manifest)
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.model} has no {name}; only safetensors weights are read")
        tensors = list_tensors(*(self.folder / name for name in names))
        return SafetensorsReader(tensors, self.family, self.arch, self.stated_quantization)

    def _weight_files(self) -> list[str]:
        """The safetensors files' names, or a pattern for a converted checkpoint's files."""
        if self.manifest is not None:
            return [f"{WEIGHTS}/*"]
        index = read_weight_map(self.folder)
        return [SINGLE] if index is None else sorted(set(index.values()))


@contextmanager
def _naming_adapter(path: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"cannot use the adapter {path}: {error}") from None


def agreed_quantization(config: EngineConfig, stored: str | None) -> str | None:
    """Only int8 is made on loading, and only from floats. Other values must name what is there."""
    asked = config.quantization
    if asked in (None, stored) or (asked == "int8" and stored is None):
        return asked or stored
    if stored is None:
        raise StartupError(
            f"--quantization {asked} needs a checkpoint that is stored so, and {config.model} is "
            "not quantised; only --quantization int8 rounds weights as they load"
        )
    raise StartupError(
        f"{config.model} is already quantised, with {stored}; leave out --quantization {asked}"
    )
