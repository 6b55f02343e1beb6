"""A bounded FIFO queue of messages in SQLite, which survives restarts and may be shared by several processes."""

import sqlite3
from pathlib import Path
from threading import Lock
from typing import Any

from rtiod_runtime.errors import RtiodError


class Backlog:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self._max_bytes = path, max_bytes
        self._lock = Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)  # it holds positions and images
        self._database = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
        self._execute("PRAGMA auto_vacuum = FULL")  # the file's size is then the size of its messages
        self._execute("CREATE TABLE IF NOT EXISTS messages (id INTEGER PRIMARY KEY AUTOINCREMENT, payload BLOB)")

    def __len__(self) -> int:
        return self._execute("SELECT count(*) FROM messages")[0][0]

    def append(self, payload: bytes) -> bool:
        """Return False, and store nothing, if the backlog is full."""
        if self.path.stat().st_size + len(payload) > self._max_bytes:
            return False
        self._execute("INSERT INTO messages (payload) VALUES (?)", payload)
        return True

    def read_oldest(self, limit: int) -> list[tuple[int, bytes]]:
        """Return (id, payload) pairs."""
        return self._execute("SELECT id, payload FROM messages ORDER BY id LIMIT ?", limit)

    def replace(self, message_id: int, payload: bytes) -> None:
        self._execute("UPDATE messages SET payload = ? WHERE id = ?", payload, message_id)

    def move_to_end(self, message_id: int) -> None:
        self._execute("UPDATE messages SET id = (SELECT max(id) + 1 FROM messages) WHERE id = ?", message_id)

    def remove(self, message_ids: list[int]) -> None:
        self._execute(f"DELETE FROM messages WHERE id IN ({', '.join('?' * len(message_ids))})", *message_ids)

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, parameters).fetchall()
        except sqlite3.Error as error:
            remedy = "check the free space, or move the file away if it is damaged"
            raise RtiodError(f"the MQTT backlog {self.path} cannot be used ({error}); {remedy}") from None
