"""Tells the files that trimtab wrote from those that a user wrote, or has edited since."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path


def digest(content: bytes) -> str:
    """A checkout that changes line ends is no edit."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: digest(content) for name, content in files.items()}


def untouched(folder: Path, record: object) -> set[str]:
    """The files in a record of digests that are inside the folder, and still as they were written."""
    found = set()
    for name, expected in record.items() if isinstance(record, dict) else ():
        try:
            path = folder / name
            inside = path.resolve().is_relative_to(folder.resolve()) and not path.is_symlink()
            if inside and path.is_file() and digest(path.read_bytes()) == expected:
                found.add(name)
        except (OSError, ValueError):
            continue
    return found


def foreign(folder: Path, files: Mapping[str, bytes], ours: set[str]) -> list[str]:
    """Those of the files that would replace something of a user's."""
    safe = ours | untouched(folder, digests(files))
    return [name for name in files if name not in safe and ((folder / name).exists() or (folder / name).is_symlink())]
