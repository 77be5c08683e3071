"""One array in one file of raw bytes. A file only ever grows, so an earlier `Array` of it stays valid."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import re
import secrets
import shutil
import sys
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdgraph.internals.torch import ordinary_tensors

NAME = re.compile(r"tdgraph-[0-9a-f]{16}")
SUFFIX = ".memmap"
BLOCK = 1 << 24  # the most bytes that are converted at once
# Linux refuses a private mapping that is larger than memory, unless told that little of it will be written.
NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Array(NamedTuple):
    """What a file holds, in row-major order. Offsets also have their last value, and the CRC-32 of their bytes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    total: int | None = None
    checksum: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def path(self, folder: Path) -> Path:
        return folder / (self.name + SUFFIX)


class Mapping(mmap.mmap):
    """A file's first bytes, copy-on-write: a write to them stays in this process."""

    path: Path


_mappings: weakref.WeakValueDictionary[int, Mapping] = weakref.WeakValueDictionary()  # by address


@contextlib.contextmanager
def opened(path: Path, mode: str) -> Iterator[IO[Any]]:
    """`open`, where a later error, such as a full disk, names the file too."""
    try:
        with open(path, mode) as file:
            yield file
    except OSError as error:
        error.filename = str(path)
        raise


def map_bytes(path: Path, size: int) -> Tensor:
    """uint8 [size], backed by the file."""
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: its data set is incomplete, or has been replaced meanwhile")
    with opened(path, "rb") as file, ordinary_tensors():
        if (found := os.fstat(file.fileno()).st_size) < size:
            raise ValueError(f"{path} is cut short: it has {found} bytes, and should have {size}")
        if not size:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        if sys.platform == "linux":
            mapping = Mapping(file.fileno(), size, flags=mmap.MAP_PRIVATE | NO_RESERVE)
        else:
            mapping = Mapping(file.fileno(), size, access=mmap.ACCESS_COPY)
        tensor = torch.frombuffer(mapping, dtype=torch.uint8)
    mapping.path, _mappings[tensor.data_ptr()] = path, mapping
    return tensor


def mapping_of(tensor: Tensor) -> Mapping | None:
    """The mapped file that `tensor` is a view of, if any."""
    return _mappings.get(tensor.untyped_storage().data_ptr())


def is_unwritten(mapping: Mapping, start: int, stop: int) -> bool:
    """Whether these bytes are still those of the file. torch counts no write through `.data` or NumPy."""
    mapped = np.frombuffer(mapping, np.uint8)
    with opened(mapping.path, "rb") as file:
        for first in range(start - start % mmap.PAGESIZE, stop, BLOCK):
            block = mapped[first : min(first + BLOCK, stop)]
            if _may_be_written(block):
                file.seek(first)
                if file.read(len(block)) != block.tobytes():
                    return False
    return True


def _may_be_written(block: np.ndarray) -> bool:
    """Linux tells which pages are private copies, so that the others need not be read."""
    count = -(-len(block) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            table.seek(block.ctypes.data // mmap.PAGESIZE * 8)
            flags = np.frombuffer(table.read(8 * count), np.uint64) >> np.uint64(61)  # present, swapped, of the file
    except OSError:
        return True
    return len(flags) != count or bool(((flags != 0) & (flags % 2 == 0)).any())


def is_linked(path: Path) -> bool:
    """Whether this file may also be another data set's, as after `cp -al` or `cp -s`."""
    return path.is_symlink() or (path.exists() and path.stat().st_nlink > 1)


def sync(path: Path) -> None:
    """Make a file or a directory survive a power cut, where the file system can."""
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            error.filename = str(path)
            raise
    finally:
        os.close(descriptor)


def read(folder: Path, array: Array) -> Tensor:
    """Map an array. Nothing is read until it is used."""
    raw = map_bytes(array.path(folder), array.nbytes)
    with ordinary_tensors():
        return (
            raw.view(array.dtype).view(array.shape) if array.nbytes else raw.new_empty(array.shape, dtype=array.dtype)
        )


def read_offsets(folder: Path, array: Array) -> np.ndarray:
    """Map offsets, and check all of them."""
    offsets, path = read(folder, array).numpy(), array.path(folder)
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        raise ValueError(f"{path} is damaged: its offsets decrease at graph {falls.argmax()}")
    if (offsets[0], offsets[-1]) != (0, array.total):
        raise ValueError(f"{path} is damaged: its offsets span {offsets[0]}:{offsets[-1]}, the values 0:{array.total}")
    if zlib.crc32(offsets.data) != array.checksum:
        raise ValueError(f"{path} is damaged: its offsets do not have the checksum that was saved")
    return offsets


def create(folder: Path, dtype: torch.dtype, row_shape: tuple[int, ...] = ()) -> Array:
    """A new file with no rows, under a name that no other has had."""
    array = Array(f"tdgraph-{secrets.token_hex(8)}", dtype, (0, *row_shape))
    array.path(folder).touch(exist_ok=False)
    return array


def create_offsets(folder: Path) -> Array:
    return extend_offsets(folder, create(folder, torch.int64)._replace(total=0, checksum=0), np.zeros(1, np.int64))


def blocks(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.detach().split(max(BLOCK * len(rows) // (rows.nbytes + 1), 1))


def extend(folder: Path, array: Array, rows: Tensor) -> Array:
    """Write `rows` after those of `array`, over whatever an unfinished writer left there.

    A linked file is left as it is, and the result names a copy.
    """
    if rows.numel():
        if is_linked(linked := array.path(folder)):
            array = array._replace(name=create(folder, array.dtype).name)
            shutil.copyfile(linked, array.path(folder))
        with opened(array.path(folder), "r+b") as file:
            file.seek(array.nbytes)
            for part in blocks(rows):
                block = part.to("cpu", array.dtype).resolve_conj().resolve_neg()
                file.write(block.contiguous().as_strided((block.numel(),), (1,)).view(torch.uint8).numpy().data)
    return array._replace(shape=(array.shape[0] + len(rows), *array.shape[1:]))


def extend_offsets(folder: Path, array: Array, lengths: np.ndarray) -> Array:
    assert array.total is not None and array.checksum is not None
    ends = np.cumsum(lengths, dtype=np.int64) + array.total
    longer = extend(folder, array, torch.from_numpy(ends))
    return longer._replace(total=array.total + int(lengths.sum()), checksum=zlib.crc32(ends.data, array.checksum))
