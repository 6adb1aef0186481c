"""An output has one writer at a time, and never replaces what that writer reads."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path

import filelock
import xarray as xr

from .files import LOCK, SUFFIXES, ZARR_MARKERS, check_writable

Input = str | PathLike[str] | xr.Dataset | None

_held: set[tuple[int, Path]] = set()  # by thread


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep every other process and thread from writing `out`, or raise at once if one is doing so.

    A thread may claim again what it holds. The system frees the lock of a killed process.
    """
    file = _lock_file(out)
    key = threading.get_ident(), file
    if key in _held:
        yield
        return
    check_writable(file, out)
    with ExitStack() as stack:
        for folder in reversed(file.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                stack.callback(_remove, folder)
        try:
            stack.enter_context(filelock.FileLock(file, blocking=False))
        except filelock.Timeout:
            raise FileExistsError(f"Another process is writing {out}. Wait for it, or choose another name.") from None
        stack.callback(_remove, file)  # While it is held, so that nobody locks a file that is about to go.
        _held.add(key)
        stack.callback(_held.remove, key)
        yield


def _lock_file(out: Path) -> Path:
    """A dataset is replaced whole, so its lock lies beside it. A folder is filled, so its lock lies inside."""
    if out.suffix in SUFFIXES:
        return out.parent.resolve() / f".{out.name}{LOCK}"
    return out.resolve() / LOCK


def _remove(path: Path) -> None:
    """Remove a file, or a folder if it is empty."""
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


def protect_inputs(outputs: Iterable[Path], inputs: Iterable[Input]) -> None:
    """Refuse an output that is an input under any name, holds one, or lies inside a Zarr store that is one.

    Patterns must have been expanded. A Dataset stands for the files that xarray opened it from.
    """
    sources = [path for each in inputs for path in _paths_of(each) if path.exists()]
    for out in outputs:
        for source in sources:
            is_store = any((source / marker).exists() for marker in ZARR_MARKERS)
            if _is_within(source, out) or (is_store and _is_within(out, source)):
                raise ValueError(f"Writing {out} would change {source}, which is an input. Choose another name.")


def _paths_of(source: Input) -> set[Path]:
    if source is None:
        return set()
    if isinstance(source, xr.Dataset):
        encodings = [source.encoding, *(variable.encoding for variable in source.variables.values())]
        names = [encoding["source"] for encoding in encodings if "source" in encoding]
        return set(map(Path, [*names, *source.encoding.get("sources", ())]))
    return {Path(source).expanduser()}


def _is_within(path: Path, place: Path) -> bool:
    path = path.resolve()
    return place.exists() and any(each.exists() and each.samefile(place) for each in (path, *path.parents))
