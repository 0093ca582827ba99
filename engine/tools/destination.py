"""The folder that a convert writes. Only what an earlier convert wrote is ever removed."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from etils import epath

from ..disk import format_size, free_bytes, is_disk_full, on_one_disk
from ..errors import StartupError, first_line
from ..loader.checkpoint import Checkpoint
from ..loader.config_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION_CONFIG
from ..loader.download import TEMPLATES, bucket_path, is_url
from ..loader.manifest import MANIFEST, UNFINISHED, WEIGHTS
from ..models.tensors import DRAFT_HEAD

# The files copied from the source. They are named one by one, so that a user's own JSON file in OUT
# is not taken for one of them.
MODEL_FILES, ADAPTER_FILES = ("config.json", GENERATION_CONFIG), (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
_COPIED = (
    *MODEL_FILES,
    *ADAPTER_FILES,
    *("tokenizer.json", "tokenizer.*.json", "tokenizer_config.json", "tokenizer.model"),
    *("vocab.json", "merges.txt", "tekken.json", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja"),
)
_WEIGHT_GROUP = re.compile(rf"{WEIGHTS}/(ends|layer_\d+|{DRAFT_HEAD})(\.orbax-checkpoint-tmp.*)?")
_METADATA_BYTES = 2**18  # more than Orbax adds to a weight group
_MAKE_ROOM = "free some space, or choose an OUT on another disk or in a bucket"


def is_copied(name: str) -> bool:
    """Whether a convert copies this file from the source model."""
    return any(fnmatchcase(name, pattern) for pattern in _COPIED)


def list_entries(folder: Any) -> Iterator[str]:
    """List a model's folder, with the weights and templates subfolders expanded by one level."""
    for entry in sorted(folder.iterdir()):
        if entry.name in (WEIGHTS, TEMPLATES) and entry.is_dir():
            yield from (f"{entry.name}/{inner.name}" for inner in sorted(entry.iterdir()))
        else:
            yield entry.name


class Destination:
    """A convert's OUT. A bad one is refused at once, and nothing changes until `writing`."""

    def __init__(self, out: str, source_root: str, *, overwrite: bool) -> None:
        self._out, self._overwrite = out, overwrite
        self._room = 0  # the bytes that were free before the first weights
        self._full = "its disk is full"
        with self._as_startup_error():
            local = os.path.realpath(os.path.expanduser(out))
            self._target = bucket_path(out) if is_url(out) else epath.Path(local)
            self._check_source(epath.Path(source_root))
            self._check_contents()
            # The old checkpoint is kept until the new one is complete, but a bucket cannot rename.
            self._by_renaming = not is_url(out) and (self._target / MANIFEST).exists()
        if self._by_renaming and os.path.ismount(self._target):
            raise StartupError(
                f"{out} is a mount point, which cannot be replaced; "
                "empty it, or choose a folder inside it as OUT"
            )

    def check_room(self, size: int, source: Checkpoint) -> None:
        """Refuse a disk that cannot hold `size` bytes, beside any download that shares it."""
        if is_url(self._out):
            return
        with self._as_startup_error():
            target = Path(self._target)
            free = free_bytes(target)
            if not self._by_renaming:  # what an unfinished convert left is removed first
                free += sum(file.stat().st_size for file in target.rglob("*") if file.is_file())
            download = source.bytes_to_fetch()
            if download and not on_one_disk(target, source.files.blobs):
                download = 0
        if size + download > free:
            shared = f", beside {format_size(download)} to download" if download else ""
            raise StartupError(
                f"{self._out} needs at least {format_size(size)}{shared}, and its disk has "
                f"{format_size(free)} free; {_MAKE_ROOM}"
            )

    def expect(self, size: int, progress: float) -> None:
        """Fail as a full disk does if `size` more bytes may not fit, before any is written.

        `progress` is the share of the model's weights that would then be written.
        """
        if is_url(self._out):
            return
        free, size = free_bytes(Path(self._target)), size + _METADATA_BYTES
        self._room = max(free, self._room)
        if free < size:
            needed = format_size(int((self._room - free + size) / progress))
            self._full = f"it needs about {needed}, and its disk has {format_size(self._room)} free"
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def writing(self) -> Iterator[Any]:
        """Yield the folder to write to. It counts as a checkpoint only after a clean exit."""
        with self._as_startup_error():
            self._check_contents()  # again, since a download may have taken long
            if self._by_renaming:
                with _replacing(Path(self._target)) as new:
                    with _marked_unfinished(folder := epath.Path(new)):
                        yield folder
                    self._check_contents()  # again, since the convert may have too
            else:
                with _marked_unfinished(self._target):
                    yield self._target

    @contextmanager
    def _as_startup_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ImportError, NotImplementedError, ValueError) as error:
            cause = f"{self._full}; {_MAKE_ROOM}" if is_disk_full(error) else first_line(error)
            raise StartupError(f"cannot write {self._out}: {cause}") from None

    def _check_source(self, source: Any) -> None:
        if self._target in source.parents:
            raise StartupError(f"the model {source} lies inside {self._out}; choose another OUT")
        if self._target == source and is_url(self._out):
            raise StartupError(
                f"{self._out} is the model itself, and a bucket cannot be converted in place; "
                "choose another OUT"
            )

    def _check_contents(self) -> None:
        target, marks = self._target, (MANIFEST, UNFINISHED)
        if not target.exists() or (target.is_dir() and not any(target.iterdir())):
            return
        if not target.is_dir() or not any((target / name).exists() for name in marks):
            raise StartupError(
                f"{target} exists and is not a converted checkpoint; choose another OUT"
            )
        for name in list_entries(target):
            if not (name in marks or is_copied(name) or _WEIGHT_GROUP.fullmatch(name)):
                raise StartupError(
                    f"{target} holds {name}, which is no part of a checkpoint; "
                    "move it, or choose another OUT"
                )
        if not self._overwrite:
            raise StartupError(f"{target} exists; pass --overwrite to replace it")


@contextmanager
def _marked_unfinished(folder: Any) -> Iterator[None]:
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / UNFINISHED).write_text("`tokenloom convert` has not finished this folder.\n")
    _remove_checkpoint(folder)  # an earlier model's files would mix with this one's
    try:
        yield
    except Exception as error:
        if is_disk_full(error):  # the disk's other users need the room back
            with suppress(OSError):
                _remove_checkpoint(folder)
                # TensorStore's error is no `OSError`. Its other writes may still land, so the mark
                # stays.
                if isinstance(error, OSError):
                    (folder / UNFINISHED).unlink()
                    if not existed:
                        folder.rmdir()
        raise
    (folder / UNFINISHED).unlink()


def _remove_checkpoint(folder: Any) -> None:
    """Remove what a convert writes, except the mark that says it is unfinished."""
    for entry in list(folder.iterdir()):
        if entry.name in (WEIGHTS, TEMPLATES):
            entry.rmtree()
        elif entry.name == MANIFEST or is_copied(entry.name):
            entry.unlink()


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield a path beside `target`, and swap it in for `target` after a clean exit."""
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}-", dir=target.parent))
    old, new = scratch / "old", scratch / "new"
    try:
        yield new
        target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and new.exists():  # only the first rename happened, so it is undone
            try:
                old.rename(target)
            except OSError as error:
                raise StartupError(
                    f"cannot replace {target} ({first_line(error)}); "
                    f"the old and the new checkpoint are kept in {scratch}"
                ) from None
        shutil.rmtree(scratch, ignore_errors=True)
