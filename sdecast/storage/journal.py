"""The resumable writer. A large output grows piece by piece in the folder OUT.partial, and appears by one rename.

    request.json    what was asked for; it marks the folder as ours
    .store/         the result so far, as Zarr; hidden, so that no search of the folder takes it for data
    done/A-B/       pieces A to B-1 are in the store; holds whatever the caller keeps about them
    work/           the same for pieces under way

Each step ends with one rename, so the folder is sound whenever the process is killed.
"""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import xarray as xr

from .chunks import Array, Store, create_netcdf, create_zarr
from .claim import claimed
from .files import check_dataset_output, check_room, flush, move_into_place

VERSION = 2
REQUEST = "request.json"


class Journal:
    """The unfinished form of `out`, whose name ends in .nc or .zarr.

        with journal.opened():
            if journal.resumed(resume, overwrite) is None:
                journal.begin(frame, arrays)
            for piece in journal.left(pieces):
                journal.store.write(...)
                journal.commit(piece)
            journal.finish(frame, arrays, overwrite)

    Other processes may write and commit pieces of their own while one holds it open.

    Args:
        identity: Plain values that two requests share only if they give one result. Its keys are words for a
            message. With None the request cannot be recognised again, and so leaves no work behind.
    """

    def __init__(self, out: Path, identity: dict[str, Any] | None):
        self.out, self.identity = out, identity
        self.folder = out.with_name(f"{out.name}.partial")
        self._store, self._netcdf = self.folder / ".store", self.folder / "result"

    @contextmanager
    def opened(self, shared: bool = False) -> Iterator[None]:
        """Claim the output. Leave no folder that holds no work, unless it is `shared` with others who may add some."""
        with claimed(self.out):
            if self.folder.is_file() or (any(self.folder.glob("*")) and not (self.folder / REQUEST).exists()):
                raise FileExistsError(f"{self.folder} is in the way, and is no unfinished output. Choose another name.")
            try:
                yield
            finally:
                if not shared and not self._holds_work():
                    self.clear()

    def resumed(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """The plan with which this request began, if it is to `resume` and there is work to go on with.

        Other work is refused, unless the caller means to `overwrite` it and not to resume.
        """
        if (overwrite and not resume) or not self._holds_work():
            return None
        if not resume:
            raise FileExistsError(
                f"{self.folder} holds unfinished work. Pass --resume to finish it, or --overwrite to start again."
            )
        if differences := self.differences():
            raise FileExistsError(
                f"{self.folder} holds the unfinished work of another request, which differs in its "
                f"{' and '.join(differences)}. Repeat that request to finish it, or pass --overwrite to start again."
            )
        return self._record()

    def differences(self) -> list[str]:
        """What sets this request apart from the one whose work the folder holds, if it holds any."""
        if not self._holds_work():
            return []
        theirs = self._record().get("identity") or {}
        if self.identity is None:
            return ["data"]
        return [name for name, value in self.identity.items() if theirs.get(name) != value]

    def begin(
        self, frame: xr.Dataset, arrays: Mapping[str, Array], plan: Mapping[str, Any] = {}, compress: bool = False
    ) -> None:
        """Start afresh, with the coordinates and attributes of `frame`, and empty `arrays`."""
        self.clear()
        self.folder.mkdir()
        record = {"version": VERSION, "identity": self.identity, **plan}
        (self.folder / REQUEST).write_text(json.dumps(record, indent=1), encoding="utf-8")
        flush(self.folder / REQUEST)
        create_zarr(self._store, frame, arrays, compress)
        if self.out.suffix == ".nc":  # A name or attribute that NetCDF cannot hold should fail before the work.
            create_netcdf(self._netcdf, frame, arrays)
        (self.folder / "done").mkdir()

    def check_room(self, arrays: Mapping[str, Array], what: str, repair: str, extra: float = 0) -> None:
        """Refuse `what` unless the disk holds the `arrays` and `extra` bytes. The folder's own room counts as free."""
        size = 4 * sum(math.prod(array.chunks.shape) for array in arrays.values())
        copies = 2 if self.out.suffix == ".nc" else 1  # NetCDF is copied from the store at the end.
        used = sum(file.stat().st_size for file in self.folder.rglob("*"))
        check_room(self.out, copies * size + extra - used, what, repair)

    @cached_property
    def store(self) -> Store:
        return Store(self._store)

    def spans(self) -> list[range]:
        """The pieces that are done, in order. Of spans with one beginning, the longest has replaced the others."""
        ends = sorted(tuple(map(int, entry.name.split("-"))) for entry in self.folder.glob("done/[0-9]*-*"))
        return list({first: range(first, stop) for first, stop in ends}.values())

    def left(self, pieces: int) -> list[int]:
        """Those of so many pieces that are not done."""
        return sorted(set(range(pieces)).difference(*self.spans()))

    def done(self, span: range) -> Path:
        return self.folder / "done" / f"{span.start}-{span.stop}"

    def workplace(self, piece: int) -> Path:
        folder = self.folder / "work" / str(piece)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def commit(self, piece: int, before: range = range(0)) -> None:
        """Mark `piece` as done. Its workplace also takes the place of the span just `before` it, if one is given."""
        folder = self.workplace(piece)
        for file in folder.iterdir():
            flush(file)
        folder.rename(self.done(range(piece - len(before), piece + 1)))
        if before:
            shutil.rmtree(self.done(before))

    def finish(self, frame: xr.Dataset, arrays: Mapping[str, Array], overwrite: bool) -> None:
        """Give the result its name. `frame` and `arrays` are those of `begin`."""
        self.store.tidy()
        result = self._store
        if self.out.suffix == ".nc":
            result = self._netcdf
            create_netcdf(result, frame, arrays)
            self.store.copy_to_netcdf(result, arrays)
        check_dataset_output(self.out, overwrite)
        move_into_place(result, self.out)
        self.clear()

    def clear(self) -> None:
        """Remove the folder: first the record of what is done, and last the file that marks it as ours."""
        with suppress(FileNotFoundError):
            (self.folder / "done").rename(self.folder / "discarded")
        for entry in sorted(self.folder.glob("*"), key=lambda entry: entry.name == REQUEST):
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        with suppress(FileNotFoundError):
            self.folder.rmdir()

    def _holds_work(self) -> bool:
        if not self.spans() or not self._store.exists():
            return False
        with suppress(ValueError):
            return self._record().get("identity") is not None
        return True

    def _record(self) -> dict[str, Any]:
        file = self.folder / REQUEST
        try:
            record = json.loads(file.read_bytes())
            if record["version"] != VERSION:
                raise ValueError(f"its version is {record['version']}, and this sdecast reads {VERSION}")
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} cannot be read: {error}. Delete {self.folder} to start again.") from None
        return record
