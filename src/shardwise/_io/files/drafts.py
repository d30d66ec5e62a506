"""Replacing a file whole or not at all: a hidden draft beside it is written, and then takes its name."""

import errno
import os
import resource
import shutil
import uuid
from contextlib import suppress
from pathlib import Path


def draft_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:12]}.partial")


def check_replaceable(path: Path, *, folder: bool = False) -> None:
    """Renaming a draft would replace these, although writing to them would not."""
    if path.exists() and not (path.is_file() or (folder and path.is_dir())):
        raise OSError("it exists, and is not a regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError("it is read-only")


def check_room(path: Path, more: int) -> None:
    """Raise if the file cannot grow by this many bytes. It is for libraries that damage a file when a write fails."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and path.stat().st_size + more > limit:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    if shutil.disk_usage(path).free < more:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def publish(draft: Path, path: Path) -> None:
    """A folder cannot replace anything in one step. So what it replaces moves aside first, where `load` looks too."""
    if path.exists() and path.is_dir() == draft.is_dir():
        shutil.copymode(path, draft)
    if draft.is_dir() and path.exists():
        remove(set_aside(path))
        path.rename(set_aside(path))
    draft.replace(path)
    remove(set_aside(path))


def set_aside(path: Path) -> Path:
    return path.with_name(f".{path.name[:200]}.replaced")


def remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def look_again(folder: Path) -> None:
    """An NFS client remembers for up to a minute that a name did not exist. Opening the folder makes it ask again."""
    with suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY))
