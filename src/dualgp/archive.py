"""The container behind saved models and checkpoints: a JSON header and arrays, in one zip file."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

_HEADER = "header"


def write_archive(path: Any, kind: str, version: int, header: dict, arrays: dict) -> None:
    """Write atomically: `path` holds either its old contents or all of the new ones."""
    path = Path(os.path.realpath(path))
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
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(arrays.pop(_HEADER).tobytes())
            found, is_newer = header["format"], header["version"] > version
        except (zipfile.BadZipFile, zlib.error, *_DAMAGE) as error:
            raise ValueError(f"{path} is damaged, or is not a {kind} file: {error}") from error
    if found != kind:
        raise ValueError(f"{path} is a {found} file, not a {kind} file.")
    if is_newer:
        raise ValueError(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"version {version}. It is from a newer dualgp: upgrade to open it."
        )
    return header, arrays


_DAMAGE = (AttributeError, EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError)
