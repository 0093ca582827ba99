"""Finds a model's files: in a folder, in a bucket, or on the Hugging Face hub."""

import logging
import os
import shutil
import tempfile
import weakref
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..config import EngineConfig
from ..errors import StartupError, first_line
from .manifest import UNFINISHED

logger = logging.getLogger(__name__)

TEMPLATES = "additional_chat_templates"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def is_url(path: str) -> bool:
    return "://" in path


def bucket_path(url: str) -> Any:
    from etils import epath

    try:
        return epath.Path(url)
    except KeyError:
        message = f"{url} is not a kind of URL that is known; give a folder, or gs:// or s3://"
        raise StartupError(message) from None


def _is_small_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _SMALL_FILES)


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # the hub passes this, and plain tqdm rejects it
        super().__init__(*arguments, **options | {"disable": True})


class ModelFiles:
    """Locates a model, and fetches its small files: everything but the weights.

    `folder` is on this machine, and holds at least those.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.model, self._on_hub = config.model, False
        self.folder = self._find(config)

    @property
    def root(self) -> str:
        """Where the weights are: a URL, or the real path of `folder`."""
        return self.model if is_url(self.model) else str(self.folder.resolve())

    def fetch_weights(self, patterns: list[str]) -> None:
        """Download a hub model's weights into `folder`. Other models' weights are read in place."""
        if self._on_hub and not all((self.folder / name).is_file() for name in patterns):
            logger.info("Downloading the weights of %s", self.model)
            self._download(patterns, self.folder.name)  # the folder is named after its commit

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
        folder, bucket = self._scratch(), bucket_path(self.model)
        try:
            for name in "", TEMPLATES:
                if (remote := bucket / name).exists():
                    (folder / name).mkdir(exist_ok=True)
                    for file in remote.iterdir():
                        if _is_small_file(file.name) or file.name == UNFINISHED:
                            (folder / name / file.name).write_bytes(file.read_bytes())
        except Exception as error:  # each storage backend raises its own type
            raise StartupError(f"cannot read {self.model}: {first_line(error)}") from None
        return folder

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        from huggingface_hub import errors, is_offline_mode, snapshot_download

        bar: Any = _NoProgressBar if patterns is _SMALL_FILES else None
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
