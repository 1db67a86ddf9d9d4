"""The container behind saved models and checkpoints: a JSON header and arrays, in one zip file."""

import json
import lzma
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

_HEADER = "header"

#: What reading arbitrary bytes as a zip file, as arrays or as a header can raise.
DAMAGE = (
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


def write_archive(path: Any, kind: str, version: int, header: dict, arrays: dict) -> None:
    """Write atomically: `path` holds either its old contents or all of the new ones."""
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {path.parent} first.")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    text = json.dumps({"format": kind, "version": version, **header})
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "xb") as file:
            if path.exists():
                temporary.chmod(path.stat().st_mode)
            entries = {_HEADER: np.frombuffer(text.encode(), np.uint8), **arrays}
            np.savez(file, allow_pickle=False, **entries)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def read_archive(path: Any, kind: str, version: int) -> tuple[dict, dict]:
    """The header and arrays of a `kind` file whose format is no newer than `version`."""
    with open(path, "rb") as file:
        try:
            # NumPy alone would trust a damaged shape, and stop reading before the checksum.
            if entry := zipfile.ZipFile(file).testzip():
                raise ValueError(f"the checksum of {entry} is wrong")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(arrays.pop(_HEADER).tobytes())
            found, is_newer = header["format"], header["version"] > version
        except DAMAGE as error:
            raise damaged(path, kind, error) from error
    if found != kind:
        raise ValueError(f"{path} is a {found} file, not a {kind} file.")
    if is_newer:
        raise ValueError(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"version {version}. It is from a newer dualgp: upgrade to open it."
        )
    return header, arrays


def damaged(path: Any, kind: str, error: Exception) -> ValueError:
    return ValueError(
        f"{path} is damaged, or is not a {kind} file ({type(error).__name__}: {error}). "
        "Copy it again in binary mode, or restore it from a backup."
    )
