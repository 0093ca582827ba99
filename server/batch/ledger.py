"""The output file, which is also the only record of what has been done."""

import fcntl
import json
import sqlite3
from pathlib import Path
from typing import Any, Self

from ...engine.errors import StartupError

_ROW_START = b'{"id": "batch_req_'


class DiskSet:
    """A set of strings in a temporary database, so that its memory does not grow with the batch."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE items (key TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, key: str) -> bool:
        """Whether it was new."""
        return bool(
            self._database.execute("INSERT OR IGNORE INTO items VALUES (?)", [key]).rowcount
        )

    def __contains__(self, key: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM items WHERE key = ?", [key]).fetchone())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()


class Ledger:
    """Rows are only appended. A kill can cut the last one short, and then it is dropped."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("a+b")
        self._answers, self._errors = DiskSet(), DiskSet()
        self.answers = 0
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another batch is writing {path}") from None
        self._file.seek(0)
        self._whole_bytes = sum(map(self._note, self._file))

    def outcome(self, row_id: str) -> str | None:
        """What an earlier run wrote for it."""
        return "answer" if row_id in self._answers else "error" if row_id in self._errors else None

    def drop_cut_row(self) -> None:
        self._file.truncate(self._whole_bytes)

    def write(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        with self._answers, self._errors:
            self._file.close()

    def _note(self, line: bytes) -> int:
        """The bytes of the line, if it is a whole row."""
        try:
            if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                return 0
            row = json.loads(line)
            if row["error"]:
                self._errors.add(row["id"])
            else:
                self.answers += self._answers.add(row["id"])
        except (ValueError, LookupError, TypeError):
            raise StartupError(f"{self._path} holds something else; choose another -o") from None
        return len(line)
