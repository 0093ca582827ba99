"""Finds a model's files: in a folder, or on the Hugging Face hub."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .errors import StartupError, first_line

logger = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_INDEX = "model.safetensors.index.json"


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
    """The weights are fetched last, so that a model we cannot serve is refused before that."""

    def __init__(self, model: str) -> None:
        self.model = model
        local = Path(os.path.expanduser(model))
        self._is_local = os.path.exists(local) or model.startswith(("/", ".", "~"))
        if self._is_local and not os.path.isdir(local):
            raise StartupError(f"{model} is not a folder; give a model's folder or its hub id")
        self.folder = local if self._is_local else self._download(_SMALL_FILES)
        if not (self.folder / "config.json").is_file():
            raise StartupError(f"{model} has no config.json, so it is not a Hugging Face model")
        self.config = read_json(self.folder / "config.json")

    def end_token_ids(self) -> set[int]:
        """Those of config.json and generation_config.json."""
        files = [self.folder / name for name in ("config.json", GENERATION_CONFIG)]
        return {t for f in files if f.is_file() for t in read_end_tokens(read_json(f), str(f))}

    def weight_files(self) -> list[Path]:
        names = ["model.safetensors"]
        if (self.folder / _INDEX).is_file():
            shards = read_json(self.folder / _INDEX).get("weight_map")
            if not isinstance(shards, dict):
                raise StartupError(f"{self.folder / _INDEX} has no weight_map")
            names = sorted(set(map(str, shards.values())))
        if not self._is_local and not all((self.folder / name).is_file() for name in names):
            logger.info("Downloading the weights of %s", self.model)
            self._download(names, revision=self.folder.name)  # the commit of the small files
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.model} has no {name}; only safetensors weights are read")
        return [self.folder / name for name in names]

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download

        bar: Any = _NoBar if patterns is _SMALL_FILES else None
        try:
            return Path(
                snapshot_download(
                    self.model, revision=revision, allow_patterns=patterns, tqdm_class=bar
                )
            )
        except errors.GatedRepoError:
            reason = "it is gated; accept its licence on huggingface.co and set HF_TOKEN"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            reason = "no such folder or hub model; check the name, and HF_TOKEN if it is private"
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            reason = f"it is not a folder, and the download failed ({first_line(error)})"
        raise StartupError(f"cannot load the model {self.model!r}: {reason}")
