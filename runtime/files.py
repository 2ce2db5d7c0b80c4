"""Writing a file whole or not at all."""

import uuid
from pathlib import Path

from ..codegen import InputError


def write_whole(path: str | Path, content: bytes) -> None:
    """Replace `path` in one move, so that a failure leaves any earlier file as it was."""
    path = Path(path)
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror}. Choose another output path.") from error
