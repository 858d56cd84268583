"""The folder that gets the Parquet files.

    DIR/.input-3fa1c09e           says which input the folder is for
    DIR/.draft-x7k2/events-...    files that are being written, where no reader looks
    DIR/events/00012-node-0.parquet

Files get their names only when all of one call's are whole, and none is ever replaced.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from planetrace.tables._decoder import TABLES, TablesError


def is_public(inputs: Sequence[str]) -> bool:
    """Whether every user may read all of the inputs."""

    def allows(path: Path, permission: int) -> bool:
        return bool(path.stat().st_mode & permission)

    def files_of(path: Path) -> Iterator[Path]:
        if not path.is_dir():
            yield path
        for folder, _, names in os.walk(path):
            yield from (Path(folder, name) for name in names)

    # A session's manifest stands for its whole folder.
    roots = [path.parent if path.name == "session.json" else path for path in map(Path, inputs)]
    try:
        files = [file.resolve() for root in roots for file in files_of(root) if file.exists()]
        folders = {folder for file in files for folder in file.parents}
        return all(allows(file, stat.S_IROTH) for file in files) and all(
            allows(folder, stat.S_IXOTH) for folder in folders
        )
    except OSError:
        return False


def check_is_free(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise TablesError(f"{folder} already exists and is never overwritten: give another name")


class OutputFolder:
    """As a context, it publishes its files at the end, or after a failure removes them.

    With `is_shared`, others may write other hosts of the same input into it, also at the same time.
    """

    def __init__(self, path: Path, fingerprint: int, *, is_shared: bool, is_public: bool) -> None:
        self._path = path
        self._marker = path / f".input-{fingerprint:08x}"
        self._is_shared = is_shared
        self._mode = 0o777 if is_public else 0o700
        self._files: list[tuple[Path, Path]] = []  # Each draft, and the name that it will get.
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> OutputFolder:
        with self._undo:
            self._claim()
            self._drafts = Path(tempfile.mkdtemp(prefix=".draft-", dir=self._path))
            self._undo.callback(shutil.rmtree, self._drafts, ignore_errors=True)
            self._undo = self._undo.pop_all()
        return self

    def _claim(self) -> None:
        self._make_folder(self._path, self._mode)
        if not self._is_shared:
            check_is_free(self._path)
        self._check_is_ours()
        self._marker.touch(self._mode & 0o666, exist_ok=self._is_shared)
        if not self._is_shared:
            self._undo.callback(self._marker.unlink)
        self._check_is_ours()  # Another input's writer may have come at the same moment.

    def _check_is_ours(self) -> None:
        names = set(os.listdir(self._path))
        if names and {name for name in names if name.startswith(".input-")} != {self._marker.name}:
            raise TablesError(f"{self._path} holds something other than the tables of this input")

    def _make_folder(self, folder: Path, mode: int) -> None:
        if folder.is_dir():
            return
        self._make_folder(folder.parent, 0o777)
        folder.mkdir(mode, exist_ok=True)
        if not self._is_shared:
            self._undo.callback(_remove_if_empty, folder)

    def new_file(self, table: str, stem: str) -> Path:
        """An empty file to write to. Any thread may call it."""
        draft = self._drafts / f"{table}-{stem}.part"
        draft.touch(self._mode & 0o666, exist_ok=False)
        self._files.append((draft, self._path / table / f"{stem}.parquet"))
        return draft

    def __exit__(self, failure: object, *details: object) -> None:
        with self._undo:
            if failure is None:
                self._publish()
                shutil.rmtree(self._drafts)
                self._undo.pop_all()

    def _publish(self) -> None:
        # Spark runs a task again if it doubts the first try, and then the same files are there.
        for draft, file in self._files:
            if file.exists() and not filecmp.cmp(draft, file, shallow=False):
                raise TablesError(f"{file} already exists and is never overwritten")
        for table in TABLES:
            self._make_folder(self._path / table, self._mode)
        # The processes come last, so a host that has those has everything.
        for draft, file in sorted(self._files, key=lambda pair: TABLES.index(pair[1].parent.name)):
            if not self._is_shared:
                self._undo.callback(file.unlink, missing_ok=True)
            if not file.exists():
                draft.rename(file)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
