"""Compiled kernels on disk: private to the user, written atomically, and checked before they are used."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from pathlib import Path


@functools.cache
def _source_digest() -> bytes:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _folder() -> Path | None:
    """The cache holds machine code, so a folder that somebody else can write to is never used."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sdesolve")
    folder = Path(os.environ.get("SDESOLVE_CACHE") or default, "kernels")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise PermissionError("other users can write to it")
    except OSError as error:
        warnings.warn(f"Kernels are not cached in {folder}: {error}. Set SDESOLVE_CACHE to another.", stacklevel=1)
        return None
    return folder


def _name(key: str) -> str:
    return hashlib.sha256(_source_digest() + key.encode()).hexdigest()


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    if folder := _folder():
        with contextlib.suppress(OSError):
            data = (folder / _name(key)).read_bytes()
            if data[:32] == _seal(key, data[32:]):
                return data[32:]
    return None


def write(key: str, content: bytes) -> None:
    """Store an entry. A full or read-only disk only costs a later process the compile."""
    if folder := _folder():
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "entry")
            draft.write_bytes(_seal(key, content) + content)
            draft.replace(folder / _name(key))
