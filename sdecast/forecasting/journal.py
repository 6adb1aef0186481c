"""The folder OUT.partial, in which a forecast grows, and from which it resumes.

    sdecast.lock    held by the process that runs the forecast
    request.json    what was asked for; written once the folder is ready for work
    .store/         the result so far, as Zarr; hidden, so that no search of the folder takes it for data
    done/A-B/       batches A to B-1 are in the store; holds their running statistics, if any
    work/           the statistics of batches under way

Each step ends with one rename, so the folder is sound whenever the process is killed.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from ..storage.files import flush, new_file

VERSION = 1
LOCK, REQUEST = "sdecast.lock", "request.json"


class Journal:
    def __init__(self, out: Path):
        self.folder = out.with_name(f"{out.name}.partial")
        self.store = self.folder / ".store"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and keep other forecasts out of it. It is removed if it ends up empty."""
        if self.folder.is_file() or (self._names() and not self._names() & {LOCK, REQUEST}):
            raise FileExistsError(f"{self.folder} is in the way, and is no unfinished forecast. Choose another name.")
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / LOCK, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(
                f"Another process is writing {self.folder}. Wait for it, or choose another name."
            ) from None
        try:
            yield
        finally:
            lock.release()
            if self._names() <= {LOCK}:
                shutil.rmtree(self.folder, ignore_errors=True)

    def _names(self) -> set[str]:
        return {entry.name for entry in self.folder.glob("*")}

    def record(self) -> dict[str, Any]:
        """What `begin` was given."""
        file = self.folder / REQUEST
        try:
            record = json.loads(file.read_bytes())
            if record["version"] != VERSION:
                raise ValueError(f"its version is {record['version']}, and this sdecast reads {VERSION}")
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} cannot be read: {error}. Pass --overwrite alone to start again.") from None
        return record

    def clear(self) -> None:
        (self.folder / REQUEST).unlink(missing_ok=True)
        for entry in self.folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry.name != LOCK:
                entry.unlink()

    def begin(self, record: dict[str, Any]) -> None:
        (self.folder / "done").mkdir()
        with new_file(self.folder / REQUEST) as file:
            file.write_text(json.dumps({"version": VERSION} | record, indent=1), encoding="utf-8")

    def spans(self) -> list[range]:
        """The batches that are done, in order. Of spans with one beginning, the longest has replaced the others."""
        if not (self.folder / REQUEST).exists():
            return []
        ends = sorted(tuple(map(int, entry.name.split("-"))) for entry in self.folder.glob("done/[0-9]*-*"))
        return list({first: range(first, stop) for first, stop in ends}.values())

    def done(self, span: range) -> Path:
        return self.folder / "done" / f"{span.start}-{span.stop}"

    def workplace(self, batch: int) -> Path:
        (folder := self.folder / "work" / str(batch)).mkdir(parents=True, exist_ok=True)
        return folder

    def commit(self, batch: int, before: range) -> None:
        """Mark `batch` as done, together with the span `before` it, which may be empty."""
        for file in (folder := self.workplace(batch)).iterdir():
            flush(file)
        folder.rename(self.done(range(before.start, batch + 1)))
        if before:
            shutil.rmtree(self.done(before))
