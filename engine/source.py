"""Finds a model's files: in a folder, in a bucket, or on the Hugging Face hub."""

import json
import logging
import os
import shutil
import tempfile
import weakref
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .config import EngineConfig
from .errors import StartupError, first_line
from .models.registry import identify
from .weights.assemble import Reader
from .weights.manifest import MANIFEST, UNFINISHED, WEIGHTS, Manifest
from .weights.orbax import OrbaxReader
from .weights.safetensors import SafetensorsReader

logger = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"
_TEMPLATES = "additional_chat_templates"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_INDEX = "model.safetensors.index.json"


def is_url(path: str) -> bool:
    return "://" in path


def is_small_file(name: str) -> bool:
    """Of those that describe a model and its tokenizer."""
    name = name.removeprefix(_TEMPLATES + "/")
    return "/" not in name and any(fnmatch(name, pattern) for pattern in _SMALL_FILES)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), str(path))  # from bytes, so that a BOM is understood
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def parse_json(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{origin} must hold a JSON object")
    return content


def read_end_tokens(content: dict[str, Any], origin: str) -> set[int]:
    value = content.get("eos_token_id")
    listed = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in listed):
        raise StartupError(f"{origin}: eos_token_id must be token ids, got {value!r}")
    return set(listed)


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # the hub's own addition to tqdm
        super().__init__(*arguments, **options | {"disable": True})


class ModelSource:
    """The weights are fetched last, so that a model we cannot serve is refused before that.

    `folder` is on this machine, and holds at least the small files.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.model, self._on_hub = config.model, False
        self.folder = self._find(config)
        if (self.folder / UNFINISHED).exists():
            raise StartupError(f"{self.model} is a convert that did not finish; convert it again")
        self._manifest = None
        if (self.folder / MANIFEST).is_file():
            content = read_json(self.folder / MANIFEST)
            self._manifest = Manifest.from_json(content, f"{self.model}/{MANIFEST}")
        if not (self.folder / "config.json").is_file():
            raise StartupError(f"{self.model} has no config.json, so it is not a model")
        self._config = read_json(self.folder / "config.json")
        self._family, self.arch = identify(self._config)
        stored = self._manifest or Manifest(None, None)
        self.dtype = stored.dtype if config.dtype == "auto" else config.dtype
        self.quantization = config.quantization or stored.quantization

    def end_token_ids(self) -> set[int]:
        """Those of config.json and generation_config.json."""
        found = read_end_tokens(self._config, "config.json")
        found |= read_end_tokens(self._config.get("text_config") or {}, "config.json")
        if (path := self.folder / GENERATION_CONFIG).is_file():
            found |= read_end_tokens(read_json(path), str(path))
        return found

    def reader(self) -> Reader:
        if self._manifest is None:
            if is_url(self.model):
                raise StartupError(f"{self.model} has no {MANIFEST}; see `tokenloom convert`")
            return SafetensorsReader(self._safetensors_files(), self._family, self.arch)
        from etils import epath

        if self._on_hub:
            self._download([f"{WEIGHTS}/*"], self.folder.name)
        root = epath.Path(self.model if is_url(self.model) else self.folder.resolve())
        return OrbaxReader(root / WEIGHTS, self.arch, int8=bool(self._manifest.quantization))

    def _find(self, config: EngineConfig) -> Path:
        if config.architecture is not None and config.load_format == "dummy":
            (folder := self._scratch()).joinpath("config.json").write_text(config.architecture)
            return folder
        local = Path(os.path.expanduser(self.model))
        is_local = os.path.exists(local) or self.model.startswith(("/", ".", "~"))
        if not is_local and not is_url(self.model):
            self._on_hub = True
            return self._download(_SMALL_FILES, config.revision)
        if config.revision is not None:
            logger.warning("--revision means nothing for %s, which is not a hub id", self.model)
        if not is_local:
            return self._copy_small_files()
        if not os.path.isdir(local):
            raise StartupError(f"{self.model} is not a folder; give a model's folder or its hub id")
        return local

    def _scratch(self) -> Path:
        folder = tempfile.mkdtemp(prefix="tokenloom-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def _copy_small_files(self) -> Path:
        from etils import epath

        folder = self._scratch()
        try:
            for name in "", _TEMPLATES:
                if (remote := epath.Path(self.model) / name).exists():
                    (folder / name).mkdir(exist_ok=True)
                    for file in remote.iterdir():
                        if is_small_file(file.name) or file.name == UNFINISHED:
                            (folder / name / file.name).write_bytes(file.read_bytes())
        except Exception as error:  # each kind of bucket has its own
            raise StartupError(f"cannot read {self.model}: {first_line(error)}") from None
        return folder

    def _safetensors_files(self) -> list[Path]:
        names = ["model.safetensors"]
        # As in transformers, a single file outranks an index, which may be left from an older save.
        if (self.folder / _INDEX).is_file() and not (self.folder / names[0]).is_file():
            shards = read_json(self.folder / _INDEX).get("weight_map")
            if not isinstance(shards, dict):
                raise StartupError(f"{self.folder / _INDEX} has no weight_map")
            names = sorted(set(map(str, shards.values())))
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            logger.info("Downloading the weights of %s", self.model)
            self._download(names, self.folder.name)  # the commit of the small files
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.model} has no {name}; only safetensors weights are read")
        return [self.folder / name for name in names]

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        from huggingface_hub import errors, is_offline_mode, snapshot_download

        bar: Any = _NoBar if patterns is _SMALL_FILES else None
        try:
            return Path(
                snapshot_download(
                    self.model, revision=revision, allow_patterns=patterns, tqdm_class=bar
                )
            )
        except errors.GatedRepoError:
            reason = "it is gated; accept its licence on huggingface.co and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            reason = f"it has no revision {revision!r}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            reason = "no such folder or hub model; check the name, and HF_TOKEN if it is private"
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            reason = f"it is not a folder, and the download failed ({first_line(error)})"
            if is_offline_mode():
                reason = "it is not a folder or in the hub's cache, and offline mode is on"
        raise StartupError(f"cannot load the model {self.model!r}: {reason}")
