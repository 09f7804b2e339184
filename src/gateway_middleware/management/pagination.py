"""Cursor pagination. A cursor holds the key of the last item, so inserts and deletes shift no page."""

from base64 import b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Sequence
from heapq import nsmallest
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from gateway_client.wire.base import Page, RequestBody
from gateway_middleware.management.context import build_field_error

CursorInteger = Annotated[int, Meta(ge=0, le=2**62)]


class Paging(RequestBody, frozen=True, kw_only=True):
    """A page request. `cursor` is the `next` of the previous page."""

    cursor: Annotated[str, Meta(max_length=1000)] | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100

    def decode_cursor[K: (int, str)](self, key_type: type[K]) -> K | None:
        """Return the key of the previous page's last item, or None for the first page."""
        if not self.cursor:
            return None
        try:
            json = b64decode(self.cursor + "==", altchars="-_")
            bounded_type: Any = CursorInteger if key_type is int else key_type
            key: K = msgspec.json.decode(json, type=bounded_type)
        except ValueError, msgspec.DecodeError:
            problem = "is not from this list. Send the last page's `next` unchanged."
            raise build_field_error("cursor", problem) from None
        return key

    def paginate[S](self, names: Iterable[str], to_wire: Callable[[str], S]) -> Page[S]:
        """Return the requested page of the resources with these `names`, sorted by name."""
        last_name = self.decode_cursor(str)
        remaining = (name for name in names if last_name is None or name > last_name)
        return self.build_page(nsmallest(self.limit + 1, remaining), str, to_wire)

    def build_page[T, S](
        self, remaining: Sequence[T], key: Callable[[T], object], to_wire: Callable[[T], S]
    ) -> Page[S]:
        """Return a page from the sorted `remaining` items. More than `limit` of them means a next page."""
        items = remaining[: self.limit]
        cursor = None
        if len(remaining) > len(items):
            cursor = urlsafe_b64encode(msgspec.json.encode(key(items[-1]))).decode().rstrip("=")
        return Page(items=tuple(map(to_wire, items)), next=cursor)
