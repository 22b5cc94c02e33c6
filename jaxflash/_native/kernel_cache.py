"""Compiled kernels on disk, which processes may read and write at the same time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

VARIABLE = "JAXFLASH_CACHE_DIR"

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxflash")


def _spare_folder() -> Path:
    """For a read-only home. Another user could have made it, so it serves only if private."""
    return Path(os.environ.get("TMPDIR") or "/tmp", f"jaxflash-{os.getuid()}")


def _is_private(path: Path) -> bool:
    status = path.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key. A damaged entry is made again, and a full disk is no error."""
    name = hashlib.sha256(key.encode()).hexdigest()
    chosen, spare = folder(), _spare_folder()
    for place in (chosen, spare):
        with contextlib.suppress(OSError):
            entry = (place / name).read_bytes()
            checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
            if checksum == _checksum(name, contents) and (place is chosen or _is_private(place)):
                return contents
    contents = make()
    for place in (chosen, spare):
        with contextlib.suppress(OSError):
            place.mkdir(0o700, parents=True, exist_ok=True)
            if place is chosen or _is_private(place):
                _write(place / name, _checksum(name, contents) + contents)
                break
    return contents


def _write(path: Path, entry: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(entry)
        draft.replace(path)
