"""The files of the disk cache. Each holds the tokens of one slot, and the runner's state after them.

Version 1 is: the bytes `TABBYKV`, a version byte, the number of tokens (4 bytes), a CRC-32 of all that follows
(4 bytes), each token (4 bytes), and the state. Numbers are little-endian. A file of another version is not used, since
all that it holds can be computed again.
"""

import os
import struct
import zlib
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

_MAGIC = b"TABBYKV\x01"
_HEADER = struct.Struct("<8sII")


class DamagedFileError(Exception):
    """The file is cut short, altered, or of another version."""


def weights_identity(paths: Iterable[Path]) -> str:
    """Return a text for `Runner.state_key` that changes when one of these files does, without reading them."""
    files = ((path.resolve(), path.stat()) for path in sorted(paths))
    return repr([(str(path), status.st_size, status.st_mtime_ns) for path, status in files])


def make_private_folder(folder: Path) -> None:
    """Create a folder in the cache's root, and that root, for their owner only."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    folder.chmod(0o700)  # it may have been copied or restored with other permissions


def write_state(path: Path, tokens: Sequence[int], state: bytes) -> None:
    """Create the file, for its owner only."""
    packed = np.asarray(tokens, "<i4").tobytes()
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines([_HEADER.pack(_MAGIC, len(tokens), zlib.crc32(state, zlib.crc32(packed))), packed, state])


def read_tokens(path: Path) -> "array[int]":
    with path.open("rb") as file:
        return array("i", np.frombuffer(_read_start(file)[0], "<i4").tolist())


def read_state(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        packed, checksum = _read_start(file)
        state = file.read()
    if zlib.crc32(state, zlib.crc32(packed)) != checksum:
        raise DamagedFileError("its checksum is wrong")
    return state


def _read_start(file: BinaryIO) -> tuple[bytes, int]:
    """Return the packed tokens and the checksum, and leave the file at the start of the state."""
    magic, count, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or _HEADER.size + 4 * count > os.fstat(file.fileno()).st_size:
        raise DamagedFileError("its header is wrong")
    return file.read(4 * count), checksum
