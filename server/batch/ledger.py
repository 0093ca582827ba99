"""The output file, which is also the only record of what has been done."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

from ...engine.errors import StartupError
from .disk_set import DiskSet

_ROW_START = b'{"id": "batch_req_'


class Ledger:
    """A rerun keeps the answers. It drops error rows, and a last row that a kill cut short."""

    def __init__(self, path: Path, model: str) -> None:
        self._path, self._model = path, model
        self.kept = 0  # answers from earlier runs
        self._kept_bytes = 0
        self._has_errors = False
        with ExitStack() as self._resources:
            self._file = self._open_locked(path)
            self._kept_ids = self._resources.enter_context(closing(DiskSet()))
            for line, row in self._whole_rows():
                self._note(row, len(line))
            self._resources = self._resources.pop_all()

    def has_answer(self, row_id: str) -> bool:
        """Whether an earlier run answered this row."""
        return row_id in self._kept_ids

    def keep_only_answers(self) -> None:
        """Rewrites the file atomically, so a kill leaves either the old one or the new one."""
        if not self._has_errors:
            self._file.truncate(self._kept_bytes)
            return
        path = self._path.resolve()
        draft_path = path.with_name(f".{path.name}.resuming")
        draft = self._open_locked(draft_path)
        draft.truncate(0)
        shutil.copymode(path, draft_path)
        draft.writelines(line for line, row in self._whole_rows() if not row["error"])
        draft.flush()
        os.fsync(draft.fileno())
        draft_path.replace(path)
        self._file = draft  # the old one stays locked, for a batch that has just opened it

    def write(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row | {"model": self._model}).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._resources.close()

    def _open_locked(self, path: Path) -> BinaryIO:
        file = self._resources.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another batch is writing {self._path}") from None
        return file

    def _whole_rows(self) -> Iterator[tuple[bytes, dict[str, Any]]]:
        self._file.seek(0)
        for line in self._file:
            whole = line.endswith(b"\n")
            if not whole and _ROW_START.startswith(line[: len(_ROW_START)]):
                return
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            match row:
                case {"id": str(), "error": _, "model": str()} if whole:
                    yield line, row
                case _:
                    raise StartupError(f"{self._path} holds something else; choose another -o")

    def _note(self, row: dict[str, Any], size: int) -> None:
        if row["error"]:
            self._has_errors = True
        elif row["model"] != self._model:
            raise StartupError(
                f"{self._path} has answers from {row['model']}, not {self._model}; "
                "choose another -o"
            )
        else:
            self.kept += self._kept_ids.add(row["id"])
            self._kept_bytes += size
