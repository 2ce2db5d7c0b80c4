"""Which files of a folder a build may replace, and reading and writing them as one."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...codegen import InputError
from ...codegen.emit import checked_prefix
from ...runtime.atomic_write import exclusive, settle
from . import ownership

STORE = "reference"
MANIFEST = f"{STORE}/build.json"
GENERATED = f"{STORE}/generated.npz"

Contents = TypeVar("Contents")


def source_identity(header_and_source: bytes) -> str:
    return hashlib.sha256(header_and_source).hexdigest()[:16]


def read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return manifest if checked_prefix(manifest["name"]) and manifest["format"] >= 1 else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_whole(folder: Path, read: Callable[[Path], Contents]) -> Contents:
    """Reads again if a compile replaced the folder meanwhile. It takes no lock, so the folder may be read-only."""

    def version() -> tuple[int, int] | None:
        settle(folder)
        try:
            status = (folder / MANIFEST).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    while True:
        before = version()
        try:
            contents = read(folder)
        except InputError:
            if version() == before:
                raise
        else:
            if version() == before:
                return contents


def check_writable(folder: Path, name: str, also: Collection[str] = ()) -> None:
    """Refuses early what `write_build` would refuse, and a user's file under one of the further names."""
    nearest = next(path for path in (folder, *folder.parents, Path()) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"'{nearest}' is a file. Give -o a folder.")
    if nearest == folder:
        with exclusive(folder):
            _refuse_foreign(folder, set(also) - _replaceable(folder, name, {})[0])
    elif not os.access(nearest, os.W_OK):
        raise InputError(f"cannot make '{folder}', since '{nearest}' is not writable. Choose another folder.")


def _refuse_foreign(folder: Path, files: Collection[str]) -> None:
    for file in sorted(files):
        if os.path.lexists(folder / file):
            raise InputError(
                f"'{folder / file}' was not written by trimtab. Move it, or choose another folder or --name."
            )


def write_build(
    folder: Path, manifest: Mapping[str, Any], files: Mapping[str, bytes], packaged: Mapping[str, bytes]
) -> list[Path]:
    """Gives the package files that were left as they are, because a user wrote or edited them."""
    with exclusive(folder) as writer:
        ours, copies = _replaceable(folder, manifest["name"], files)
        theirs = ownership.foreign(folder, packaged, ours)
        packaged = {name: content for name, content in packaged.items() if name not in theirs}
        recorded = {**manifest, "package_files": ownership.digests(packaged)}
        text = json.dumps(recorded, indent=2, default=lambda value: np.asarray(value).tolist())
        written = {**copies, **packaged, **files, MANIFEST: text.encode()}
        writer.replace(written, ours - set(written))
    return [folder / name for name in theirs]


def _sources(name: str) -> list[str]:
    return [f"{name}.h", f"{name}.c"]


def _files_of(name: str) -> set[str]:
    stored = (f"{STORE}/{file}" for file in ("model.onnx", "lowered.json", "lowered.npz", "golden.npz"))
    return {*_sources(name), "report.json", "report.html", MANIFEST, GENERATED, *stored}


def _replaceable(folder: Path, name: str, files: Mapping[str, bytes]) -> tuple[set[str], dict[str, bytes]]:
    """The files that an earlier build wrote, and copies to keep of any C that may have been edited unnoticed."""
    earlier = read_manifest(folder)
    ours = _files_of(earlier["name"]) if earlier else set()
    found = [file for file in _sources(earlier["name"]) if (folder / file).is_file()] if earlier else []
    if earlier and earlier["name"] != name and found:
        raise InputError(
            f"'{folder}' holds the build named '{earlier['name']}', and a folder holds one build. Choose another "
            f"folder. To replace that build, give --name {earlier['name']}, or delete {' and '.join(found)}."
        )
    _refuse_foreign(folder, _files_of(name) - ours)
    if not earlier:
        return ours, {}

    present = {file: (folder / file).read_bytes() for file in found}
    doubtful = [file for file in _unconfirmed(folder, earlier, present) if present[file] != files.get(file)]
    copies = {} if earlier.get("identity") else {f"{file}.old": present[file] for file in doubtful}
    if doubtful and (not copies or ownership.foreign(folder, copies, set())):
        raise InputError(
            f"'{folder / doubtful[-1]}' has been edited since it was generated. Move it if you want to keep the "
            "edits, or else delete it."
        )
    return ours | ownership.untouched(folder, earlier.get("package_files")), copies


def _unconfirmed(folder: Path, manifest: Mapping[str, Any], sources: Mapping[str, bytes]) -> list[str]:
    """Those of the sources that no stored hash shows to be as they were generated."""
    if source_identity(b"".join(sources.values()).replace(b"\r\n", b"\n")) == manifest.get("identity"):
        return []
    try:
        hashes = dict(json.loads((folder / "report.json").read_bytes())["hashes"])
    except (OSError, ValueError, KeyError, TypeError):
        hashes = {}
    return [file for file, content in sources.items() if ownership.digest(content) != hashes.get(file)]
