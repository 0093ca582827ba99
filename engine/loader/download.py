"""Finds a model's files: in a folder, in a bucket, or on the Hugging Face hub."""

import logging
import os
import shutil
import tempfile
import time
import warnings
import weakref
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..config import EngineConfig
from ..disk import format_size, free_bytes, is_disk_full
from ..errors import StartupError, first_line
from .config_files import ADAPTER_WEIGHTS
from .manifest import UNFINISHED

logger = logging.getLogger(__name__)

TEMPLATES = "additional_chat_templates"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", ADAPTER_WEIGHTS]
_STALLED_SECONDS = 120  # a partial file that has not grown for this long has no writer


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


def _make_room(abandoned: int = 0) -> str:
    # Either of the first two outranks HF_HOME.
    named = (name for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") if name in os.environ)
    advice = f"free some space, or set {next(named, 'HF_HOME')} to a folder on a larger disk"
    if abandoned:
        advice += f" (*.incomplete files of killed downloads hold {format_size(abandoned)})"
    return advice


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # the hub passes this, and plain tqdm rejects it
        super().__init__(*arguments, **options | {"disable": True})


class ModelFiles:
    """Locates a model, and fetches its small files: everything but the base weights.

    `folder` is on this machine, and holds at least those.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.model, self.on_hub = config.model, False
        self.folder = self._find(config)

    @property
    def root(self) -> str:
        """Where the weights are: a URL, or the real path of `folder`."""
        return self.model if is_url(self.model) else str(self.folder.resolve())

    def fetch_weights(self, patterns: list[str]) -> None:
        """Download a hub model's weights into `folder`. Other models' weights are read in place."""
        if not self._lacks(patterns):
            return
        # The room is measured first, so that a file which another host finishes meanwhile can only
        # make the check more lenient.
        free, (growing, abandoned) = free_bytes(self.blobs), self._partial_bytes()
        if (needed := self._unfetched_bytes(patterns) - growing) > free:
            raise StartupError(
                f"{self.model} needs {format_size(needed)} more in {self.blobs.parents[1]}, "
                f"which has {format_size(free)} free; {_make_room(abandoned)}"
            )
        logger.info("Downloading the weights of %s", self.model)
        self._download(patterns, self.folder.name)  # the folder is named after its commit

    @property
    def blobs(self) -> Path:
        """Where the hub's cache holds a hub model's bytes. `folder` has only links to them."""
        return self.folder.parents[1] / "blobs"

    def bytes_to_fetch(self, patterns: list[str]) -> int:
        """How much more of the disk `fetch_weights` would take."""
        if not self._lacks(patterns):
            return 0
        return max(self._unfetched_bytes(patterns) - self._partial_bytes()[0], 0)

    def _lacks(self, patterns: list[str]) -> bool:
        return self.on_hub and not all((self.folder / name).is_file() for name in patterns)

    def _unfetched_bytes(self, patterns: list[str]) -> int:
        from huggingface_hub import snapshot_download

        options: Any = {"allow_patterns": patterns, "tqdm_class": _NoProgressBar}
        try:
            files = snapshot_download(
                self.model, revision=self.folder.name, dry_run=True, **options
            )
        except Exception:  # the download meets the same fault, and explains it
            return 0
        return sum(file.file_size or 0 for file in files if file.will_download)

    def _partial_bytes(self) -> tuple[int, int]:
        """The disk held by partial files: those that will be finished, and those that will not.

        Older hub clients resume `HASH.incomplete`. Newer ones write `HASH.RANDOM.incomplete`, which
        is finished only if its process, perhaps on another host, is still writing it.
        """
        growing = abandoned = 0
        for file in self.blobs.glob("*.incomplete"):
            with suppress(OSError):
                status = file.stat()
                held = min(status.st_size, 512 * status.st_blocks)  # the file may be sparse
                if len(file.suffixes) == 1 or time.time() - status.st_mtime < _STALLED_SECONDS:
                    growing += held
                else:
                    abandoned += held
        return growing, abandoned

    def _find(self, config: EngineConfig) -> Path:
        if config.architecture is not None and config.load_format == "dummy":
            (folder := self._scratch()).joinpath("config.json").write_text(config.architecture)
            return folder
        local = Path(os.path.expanduser(self.model))
        is_local = os.path.exists(local) or self.model.startswith(("/", ".", "~"))
        if not is_local and not is_url(self.model):
            self.on_hub = True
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
        from huggingface_hub import constants, errors, is_offline_mode, snapshot_download

        bar: Any = _NoProgressBar if patterns is _SMALL_FILES else None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Not enough free disk space")  # one for each file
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
            if is_disk_full(error):
                reason = f"the disk of {constants.HF_HUB_CACHE} is full; {_make_room()}"
            elif is_offline_mode():
                reason = "it is not a folder or in the hub's cache, and offline mode is on"
        raise StartupError(f"cannot load the model {self.model!r}: {reason}")
