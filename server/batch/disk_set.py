"""A set of strings in a temporary database, so that its memory does not grow with the batch."""

import sqlite3


class DiskSet:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE items (key TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, key: str) -> bool:
        """Adds a key, and says whether it was new."""
        return bool(
            self._database.execute("INSERT OR IGNORE INTO items VALUES (?)", [key]).rowcount
        )

    def __contains__(self, key: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM items WHERE key = ?", [key]).fetchone())

    def close(self) -> None:
        self._database.close()
