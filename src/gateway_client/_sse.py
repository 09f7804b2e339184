"""An incremental parser of server-sent events."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import NamedTuple


class Event(NamedTuple):
    """One event: its `event:` name, which may be empty, and its joined `data:` lines."""

    name: bytes
    data: bytes


class EventSplitter:
    """Splits one byte stream into events, regardless of its chunk boundaries."""

    def __init__(self) -> None:
        self._line_buffer = bytearray()
        self._is_after_cr = False
        self._event_name = b""
        self._data_lines: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[Event]:
        """Yield the events that `chunk` completes."""
        # Unlike str, bytes split only at LF, CRLF and CR, so a U+2028 in the model's output is preserved.
        for fragment in chunk.splitlines(keepends=True):
            completes_crlf = self._is_after_cr and fragment == b"\n"
            self._is_after_cr = fragment.endswith(b"\r")
            if completes_crlf:
                continue
            self._line_buffer += fragment
            if fragment.endswith((b"\n", b"\r")):
                line = bytes(self._line_buffer).rstrip(b"\r\n").removeprefix(BOM_UTF8)
                self._line_buffer.clear()
                if event := self._parse_line(line):
                    yield event

    def _parse_line(self, line: bytes) -> Event | None:
        if not line:
            event = Event(self._event_name, b"\n".join(self._data_lines))
            self._event_name, self._data_lines = b"", []
            return event if event.data or event.name == b"error" else None
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data_lines.append(value.removeprefix(b" "))
        elif field == b"event":
            self._event_name = value.removeprefix(b" ")
        return None
