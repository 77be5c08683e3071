"""A write to a data set's directory, which takes effect whole or not at all.

New graphs go into new files, or past the end that the manifest gives for the old ones. Until the manifest is
replaced, a reader sees none of it, whatever happens to the writer. During a first write the manifest's draft
exists, which tells the remains of a killed writer from a data set that has lost its manifest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import filelock

from tdgraph.disk import files, manifest
from tdgraph.disk.append import Written, append, representatives, sizes_of
from tdgraph.disk.info import encode_info, merged
from tdgraph.disk.manifest import Manifest
from tdgraph.disk.read import map_all
from tdgraph.disk.values import encode
from tdgraph.packed.field import Fields
from tdgraph.packed.keys import field_name
from tdgraph.packed.model import Packed

LOCK = "tdgraph.lock"


def _is_array(path: Path) -> bool:
    return path.suffix == files.SUFFIX and bool(files.NAME.fullmatch(path.stem))


def _acquire(path: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(path, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise RuntimeError(f"Another writer is at work in {path.parent}") from None
    return lock


def _unshared_lock(path: Path) -> filelock.BaseFileLock:
    """A linked lock file would also hold up the writers of another data set, so it is replaced."""
    if path.is_symlink():
        path.unlink(missing_ok=True)
    lock = _acquire(path)
    if not files.is_linked(path):
        return lock
    try:
        path.unlink()
        return _acquire(path)
    finally:
        lock.release()


class Transaction:
    """Holds the directory against other writers until `commit` or `abort`.

    Attributes:
        written: the graphs so far, if any were given.
        info: that of the manifest. An append keeps it.
    """

    def __init__(self, folder: Path, append: bool, overwrite: bool) -> None:
        if append and overwrite:
            raise ValueError("Choose one of append and overwrite")
        self.folder, self._made = folder, not folder.exists()
        self.written: Written | None = None
        self.info: Any = None
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / manifest.NAME).exists():
            for path in folder.iterdir():
                if not _is_array(path) and path.name not in (LOCK, manifest.DRAFT):
                    raise FileExistsError(f"{folder} holds no data set but other files, such as {path.name}")
        elif not append and not overwrite:
            raise self._exists()
        self._lock = _unshared_lock(folder / LOCK)
        try:
            self._start(append, overwrite)
        except BaseException:
            self._lock.release()
            raise

    def _exists(self) -> FileExistsError:
        return FileExistsError(
            f"{self.folder} already holds saved data. Pass overwrite=True to replace it, or add to it with "
            f"DatasetWriter(path, append=True)."
        )

    def _start(self, append: bool, overwrite: bool) -> None:
        if (self.folder / manifest.NAME).exists():
            if append:
                saved = manifest.read(self.folder)
                self.info = saved.info
                self.written = Written(saved, representatives(sizes_of(map_all(self.folder, saved))))
            elif not overwrite:
                raise self._exists()
            elif not any(map(_is_array, self.folder.iterdir())):
                manifest.read(self.folder)  # it may be another program's, which is not ours to replace
        elif overwrite or (self.folder / manifest.DRAFT).exists() or not any(map(_is_array, self.folder.iterdir())):
            (self.folder / manifest.DRAFT).touch()
        else:
            raise FileNotFoundError(
                f"{self.folder / manifest.NAME} is missing, but the other files of a data set are there. "
                f"Restore it, or pass overwrite=True to replace them."
            )
        self._remove_unused_files()

    def roll_back(self, written: Written | None) -> None:
        """Return to an earlier value of `written`, and free the space of what was added since."""
        self.written = written
        self._remove_unused_files()

    def add(self, part: Packed, fields: Fields | None = None) -> None:
        for key in part.schema.roles:
            try:
                encode(key)
            except TypeError as error:
                raise TypeError(f"The name of {field_name(key)} holds {error}, which only pickle could save") from None
        self.written = append(self.folder, self.written, part, fields)

    def commit(self, single: bool = False) -> None:
        assert self.written is not None
        saved = dataclasses.replace(self.written.manifest, single=single, info=self.info)
        try:
            for array in saved.arrays():
                files.sync(array.path(self.folder))
            files.sync(self.folder)
            manifest.write(self.folder, saved)
            files.sync(self.folder)  # before the files of the former manifest go
        finally:
            self.abort()

    def abort(self) -> None:
        """Remove whatever the manifest does not name, and let other writers in."""
        try:
            self.roll_back(None)
            (self.folder / manifest.DRAFT).unlink(missing_ok=True)
        finally:
            self._lock.release()
        if self._made and not (self.folder / manifest.NAME).exists():
            with contextlib.suppress(OSError):
                (self.folder / LOCK).unlink(missing_ok=True)
                self.folder.rmdir()

    def _remove_unused_files(self) -> None:
        """Free the space of unfinished writes and of replaced data. A process that has mapped those keeps them."""
        saved: Manifest | None
        try:
            saved = manifest.read(self.folder)
        except FileNotFoundError:
            saved = None
        except ValueError:
            return  # damaged or newer: nobody can say which files it needs
        needed = [version for version in (saved, self.written and self.written.manifest) if version is not None]
        sizes = {array.path(self.folder): array.nbytes for version in needed for array in version.arrays()}
        for path in list(self.folder.iterdir()):
            with contextlib.suppress(PermissionError):  # Windows keeps a mapped file as it is
                if path in sizes and not files.is_linked(path) and path.stat().st_size > sizes[path]:
                    os.truncate(path, sizes[path])
                elif path not in sizes and _is_array(path):
                    path.unlink()


def save(packed: Packed, single: bool, folder: Path, overwrite: bool) -> None:
    info = encode_info(merged(packed.schema.infos))
    transaction = Transaction(folder, False, overwrite)
    transaction.info = info
    try:
        transaction.add(packed)
    except BaseException:
        transaction.abort()
        raise
    transaction.commit(single)
