"""Editing a config file while gateways read it and other commands edit it."""

import errno
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gateway_middleware.cli.errors import CommandError

_BOM = "\ufeff"
_NOT_REPLACEABLE = (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EROFS)
"""The directory is read-only, the owner cannot be kept, or the file is a mount point."""


def edit_file(path: Path, edit: Callable[[str], str]) -> None:
    """Apply `edit` to the text at `path` under a lock. Keep the BOM, line endings, mode, owner and links."""
    try:
        with _open_locked(path) as file:
            old_content = file.read()
            new_content = _edit_text(old_content.decode(), edit).encode()
            # An append or a changed hash moves no other byte, so it needs no temporary file. That keeps the
            # inode, which is all that a container sees of a file that is mounted by itself.
            in_place = len(new_content) == len(old_content) or new_content.startswith(old_content)
            if in_place or not _replace_file(path.resolve(), new_content):
                _overwrite_file(file, len(old_content), new_content)
    except UnicodeDecodeError:
        raise CommandError(f"{path}: is not UTF-8. Save it again with the UTF-8 encoding.") from None
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}.") from None


def _edit_text(original: str, edit: Callable[[str], str]) -> str:
    """Call `edit` on `original` without its BOM and with LF line endings, unless its endings are mixed."""
    text = original.removeprefix(_BOM)
    line_endings = set(re.findall(r"\r\n?|\n", text))
    newline = line_endings.pop() if len(line_endings) == 1 else "\n"
    return _BOM * original.startswith(_BOM) + edit(text.replace(newline, "\n")).replace("\n", newline)


@contextmanager
def _open_locked(path: Path) -> Iterator[BinaryIO]:
    while True:
        with path.open("r+b", buffering=0) as file:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
            # The previous holder of the lock may have replaced the file.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return


def _replace_file(path: Path, content: bytes) -> bool:
    """Replace `path` atomically. Return False if that is impossible, or would change its owner or links."""
    status = path.stat()
    if status.st_nlink > 1 or sys.platform == "win32":  # Windows cannot replace an open file
        return False
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".gateway-", delete_on_close=False) as file:
            os.chown(file.name, status.st_uid, status.st_gid)
            shutil.copystat(path, file.name)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
    except OSError as error:
        if error.errno in _NOT_REPLACEABLE:
            return False
        raise
    return True


def _overwrite_file(file: BinaryIO, old_size: int, content: bytes) -> None:
    """Write `content` in place. The file grows first, so a full disk fails before an old byte changes."""
    try:
        _write_at(file, old_size, content[old_size:])
    except BaseException:
        file.truncate(old_size)
        raise
    # The padding keeps the file valid until it is truncated.
    _write_at(file, 0, content[:old_size].ljust(old_size))
    file.truncate(len(content))
    os.fsync(file.fileno())


def _write_at(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    while data:
        data = data[file.write(data) :]
