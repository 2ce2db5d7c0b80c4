"""Fetches CMSIS-DSP's C, which Arm ships in the source distribution of its Python wrapper."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "1.10.3"
BUILD = Path(__file__).resolve().parents[2] / "build"
FOLDERS = ("Include", "PrivateInclude", "Source")


def cmsis_folders():
    """Where its headers and kernels are; the first call downloads them."""
    root = BUILD / f"cmsisdsp-{VERSION}"
    if not root.exists():
        BUILD.mkdir(exist_ok=True)
        # Unpacked aside and then moved, so that an interrupted download is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            options = ["--quiet", "--no-deps", "--no-binary", "cmsisdsp", "--no-build-isolation", "--dest", folder]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, f"cmsisdsp=={VERSION}"], check=True)
            with tarfile.open(Path(folder, f"{root.name}.tar.gz")) as archive:
                for member in archive:
                    path = Path(folder, member.name).resolve()
                    if member.isfile() and path.is_relative_to(Path(folder, root.name).resolve()):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(archive.extractfile(member).read())
            Path(folder, root.name).rename(root)
    return tuple(root / name for name in FOLDERS)
