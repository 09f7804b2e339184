"""Decoding untrusted JSON in bounded memory.

Three bytes of `[],` become about sixty in Python, so an array or an object is never decoded whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway_middleware.errors import GatewayError

DECODE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)

_MAX_KEY_LENGTH = 1024


class SkippedArray(Struct, array_like=True, gc=False):
    """An array whose items are not decoded."""


@dataclass
class SkippedObject:
    """An object whose fields are not decoded. A union may contain only one `Struct`, so this is none."""


Scalar = str | int | float | bool | None
AnyValue = Scalar | SkippedArray | SkippedObject


class TooManyItemsError(ValueError):
    """An array, an object or a key is longer than its decoder allows."""


class _Key(str):
    """A custom type, so that msgspec calls the hook for every key, including duplicates."""


def build_invalid_json_error() -> GatewayError:
    """Return the 400 for a body that must be parsed and cannot be."""
    message = "The body must be a JSON object in UTF-8, with no byte order mark."
    return GatewayError(400, "invalid_json", message)


def decode_object(
    document: bytes | Raw, max_keys: int, normalize: Callable[[str], str] = str
) -> tuple[dict[Any, Raw], int]:
    """Return an object's fields under keys passed through `normalize`, and its key count with duplicates."""
    key_count = 0

    def decode_key(_: type, key: str) -> _Key:
        nonlocal key_count
        key_count += 1
        if key_count > max_keys or len(key) > _MAX_KEY_LENGTH:
            raise OverflowError  # msgspec would report a ValueError as an error in the document
        return _Key(normalize(key))

    try:
        return msgspec.json.decode(document, type=dict[_Key, Raw], dec_hook=decode_key), key_count
    except OverflowError:
        raise TooManyItemsError from None


def decode_array(document: bytes | Raw, max_items: int) -> list[Raw]:
    """Return the items of a `document` that starts with `[`."""
    try:
        return list(filter(None, msgspec.structs.astuple(_build_array_decoder(max_items)(document))))
    except msgspec.ValidationError:
        raise TooManyItemsError from None


@cache
def _build_array_decoder(max_items: int) -> Callable[[bytes | Raw], Any]:
    # A list would be built whole before its length could be checked. This stops at the first excess item.
    fields = [(f"item{index}", Raw, Raw()) for index in range(max_items)]
    struct_type = msgspec.defstruct("_Items", fields, array_like=True, forbid_unknown_fields=True)
    return msgspec.json.Decoder(struct_type).decode
