"""Writing files whole or not at all, even if the process is killed or another writes at the same time.

Several files of a folder are replaced in place, so that the folder and all else in it stay where they are:

1. The new files, copies of the old ones and a plan go into a staging folder.
2. Each file becomes a symbolic link through `view`, which points to the old copies.
3. One rename points `view` to the new files. That is the commit.
4. Each link is replaced by the file that it points to.

So a reader finds all the old files or all the new ones, and whoever takes the lock next finishes step 4. Without
symbolic links, as on Windows and FAT, step 4 first removes all the old files: some may be missing, but none is mixed.
"""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ..codegen import InputError

STAGING, LOCK = ".trimtab.partial", ".trimtab.lock"


def write_whole(path: str | Path, content: bytes) -> None:
    """Replace `path` in one move, so that a failure leaves any earlier file as it was."""
    path = Path(path)
    # The names are the same at each try, so a retry clears what a kill left.
    stem = f".trimtab-{zlib.crc32(os.fsencode(path.name)):08x}"
    partial = path.parent / f"{stem}.partial"
    with _reported(path), _locked(path.parent / f"{stem}.lock"):
        try:
            _write(partial, content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def exclusive(folder: Path) -> Iterator[FolderWriter]:
    """Wait for other writers of the folder, and finish or undo what a killed one left."""
    with _reported(folder), _locked(folder / LOCK):
        writer = FolderWriter(folder)
        writer.settle()
        yield writer


def settle(folder: Path) -> None:
    """For a reader, which may have no right to write."""
    if os.path.lexists(folder / STAGING):
        with suppress(InputError), exclusive(folder):
            pass


class FolderWriter:
    """Names are relative to the folder, with forward slashes."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._staging = folder, folder / STAGING
        self._old, self._new, self._view, self._plan = (self._staging / part for part in ("old", "new", "view", "plan"))

    def replace(self, files: Mapping[str, bytes], removed: Collection[str] = ()) -> None:
        """Write the files and remove the others that are named, all together or not at all."""
        names = [*files, *sorted(removed)]
        try:
            for name, content in files.items():
                _write(self._new / name, content)
            for name in names:
                if (self._folder / name).exists():
                    (self._old / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(self._folder / name, self._old / name)
            self._put(self._plan, json.dumps({"written": [*files], "removed": [*removed]}).encode())
            for name in files:  # before the commit, since it may fail
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            if self._start_view():
                for name in names:
                    self._link(self._folder / name, self._view / name)
                self._link(self._view, self._new)
            else:
                self._put(self._view, b"")
        finally:
            self.settle()

    def settle(self) -> None:
        """Step 4, which may itself be cut short and run again."""
        if self._staging.is_symlink():
            self._staging.unlink()
        if self._plan.exists():
            written, removed = self._planned()
            if self._view.is_file() or (self._view.is_symlink() and self._view.readlink().name == self._new.name):
                self._finish([name for name in written if (self._new / name).exists()], removed)
            else:
                self._undo([*written, *removed])
            self._plan.unlink()
        if self._staging.exists():
            shutil.rmtree(self._staging)

    def _planned(self) -> tuple[list[str], list[str]]:
        try:
            plan = json.loads(self._plan.read_bytes())
            written, removed = list(plan["written"]), list(plan["removed"])
            if not any(Path(name).anchor or ".." in Path(name).parts for name in written + removed):
                return written, removed
        except (ValueError, KeyError, TypeError):
            pass
        raise InputError(f"'{self._staging}' is damaged. Delete it, and write the folder again.")

    def _finish(self, written: list[str], removed: list[str]) -> None:
        for name in written + removed:
            path, copy = self._folder / name, self._old / name
            if not self._is_link(name) and path.is_file() and copy.is_file() and path.read_bytes() == copy.read_bytes():
                path.unlink()
        for name in written:
            path = self._folder / name
            if self._is_link(name) or not path.exists():  # anything else was put there since, by a user
                path.parent.mkdir(parents=True, exist_ok=True)
                (self._new / name).replace(path)
        self._drop(removed)

    def _undo(self, names: list[str]) -> None:
        for name in names:
            if self._is_link(name) and (self._old / name).exists():
                (self._old / name).replace(self._folder / name)
        self._drop(names)

    def _drop(self, names: list[str]) -> None:
        """Remove those that are still links, and the folders that hold nothing more."""
        for name in names:
            if self._is_link(name):
                (self._folder / name).unlink()
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self._folder / parent).rmdir()

    def _is_link(self, name: str) -> bool:
        path = self._folder / name
        return path.is_symlink() and STAGING in path.readlink().parts

    def _start_view(self) -> bool:
        if os.name == "nt":  # where one link to a folder cannot replace another
            return False
        try:
            self._link(self._view, self._old)
        except OSError:
            return False
        return True

    def _link(self, path: Path, target: Path) -> None:
        """In one move. The link is relative, so the folder may be moved or copied."""
        spare = self._staging / "spare"
        absolute = self._folder.resolve() / target.relative_to(self._folder)
        spare.symlink_to(os.path.relpath(absolute, path.parent.resolve()))
        spare.replace(path)

    def _put(self, path: Path, content: bytes) -> None:
        spare = self._staging / "spare"
        spare.unlink(missing_ok=True)
        _write(spare, content)
        spare.replace(path)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system releases the lock of a process that dies."""
    from filelock import FileLock  # slow to import

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path):
        try:
            yield
        finally:
            # FileLock tries again if it finds that it has locked a deleted file. On Windows it deletes the file itself.
            with suppress(OSError):
                path.unlink()


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror or error}. Choose another output path.") from error
