"""The container behind saved models and checkpoints: a JSON header and arrays, in one zip file."""

import contextlib
import json
import math
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

type FilePath = str | os.PathLike

CHECKPOINT = "dualgp checkpoint", 2


def write_archive(path: FilePath, kind: str, version: int, header: dict, arrays: dict) -> None:
    """Write atomically: `path` holds either its old contents or all of the new ones."""
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {path.parent} first.")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    text = json.dumps({"format": kind, "version": version, **header}).encode()
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "xb") as file:
            if path.exists():
                temporary.chmod(path.stat().st_mode)
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in {"header": np.frombuffer(text, np.uint8), **arrays}.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def read_archive(path: FilePath, kind: str, version: int, *other: object) -> tuple[dict, dict]:
    """The header and arrays of a `kind` file no newer than `version`, or of one `other` pair."""
    with open(path, "rb") as file, blaming(path, kind), zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        if (claimed := sum(entry.file_size for entry in entries)) > os.path.getsize(path):
            raise ValueError(f"its entries would inflate to {claimed:,} bytes")
        arrays = {e.filename.removesuffix(".npy"): _read_array(archive, e) for e in entries}
        arrays.pop("allow_pickle", None)  # Release 0.1 stored this option under NumPy 2.0 and 2.1.
        header = json.loads(arrays.pop("header").tobytes())
        found = header["format"]
        kind, version = other if other[:1] == (found,) else (kind, version)  # type: ignore[assignment]
        is_newer = header["version"] > version
    if found != kind:
        raise ValueError(f"{path} is a {found} file, not a {kind} file.")
    if is_newer:
        raise ValueError(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"version {version}. It is from a newer dualgp: upgrade to open it."
        )
    return header, arrays


def _read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    """NumPy would allocate any shape that is claimed, or stop short of the checksum."""
    with archive.open(info) as entry:
        np.lib.format.read_magic(entry)
        shape, _, dtype = np.lib.format.read_array_header_1_0(entry)
        count, size = math.prod(shape), info.file_size - entry.tell()
        if count * max(dtype.itemsize, 1) != size:
            raise ValueError(f"{info.filename} claims {count:,} entries, but has {size:,} bytes")
        entry.seek(0)
        return np.lib.format.read_array(entry, allow_pickle=False)


class Refusal(ValueError):
    """The file is intact, but what it holds cannot be used."""


@contextlib.contextmanager
def blaming(path: FilePath, kind: str) -> Iterator[None]:
    """Arbitrary bytes, read as a zip file, arrays or a header, can raise almost anything."""
    try:
        yield
    except MemoryError:
        raise
    except Refusal as error:
        raise ValueError(f"Cannot load {path}: {error}") from None
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, or is not a {kind} file ({type(error).__name__}: {error}). "
            "Copy it again in binary mode, or restore it from a backup."
        ) from error
