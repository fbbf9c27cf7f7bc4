"""Notices that the SQLite file was deleted, moved or replaced.

SQLite doesn't, in WAL mode: it goes on committing to a file that no restart will find.
"""

from pathlib import Path


class SqliteFile:
    """With no path, as for PostgreSQL, it never objects."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._inode: int | None = None

    def check(self) -> None:
        """Raises OSError unless the path still leads to the file that was first seen there."""
        if self._path is None or (self._inode is None and not self._path.exists()):
            return
        inode = self._path.stat().st_ino
        if self._inode is None:
            self._inode = inode
        elif inode != self._inode:
            raise OSError(f"{self._path} was replaced while in use; put it back, or restart")

    def forget(self) -> None:
        self._inode = None
