"""trimtab convert"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import refuse_to_replace


def convert(
    old: Annotated[Path, Argument(metavar="OLD_DIR", help="The build folder of the firmware that saved the weights.")],
    blob: Annotated[Path, Argument(metavar="BLOB", exists=True, dir_okay=False, help="What its NAME_save wrote.")],
    new: Annotated[Path, Argument(metavar="NEW_DIR", help="The build folder of the rebuilt firmware.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The blob to write.")],
) -> None:
    """Convert saved weights for a rebuilt firmware of the same model."""
    from ..pipeline import convert_weights
    from ..runtime.atomic_write import write_whole

    refuse_to_replace(output, [blob])
    write_whole(output, convert_weights(old, blob.read_bytes(), new, progress=print))
    print(f"Wrote {output}")
