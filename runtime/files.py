"""Writing files whole or not at all."""

import uuid
from collections.abc import Mapping
from pathlib import Path

from ..codegen import InputError


def write_whole(path: str | Path, content: bytes) -> None:
    """Replace `path` in one move, so that a failure leaves any earlier file as it was."""
    write_together({Path(path): content})


def write_together(files: Mapping[Path, bytes]) -> None:
    """No file is replaced until all of them are safely on disk."""
    partials: dict[Path, Path] = {}
    try:
        try:
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                partials[path] = path.parent / f".{uuid.uuid4().hex}.partial"
                partials[path].write_bytes(content)
            for path, partial in partials.items():
                partial.replace(path)
        finally:
            for partial in partials.values():
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror}. Choose another output path.") from error
