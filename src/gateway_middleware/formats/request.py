"""Checking and rewriting a JSON request body, in any format."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from gateway_middleware.errors import GatewayError
from gateway_middleware.formats import decoding

_MAX_KEYS = 20_000
MAX_UNCHECKED_BYTES = _MAX_KEYS * len('"":0,')
"""A document up to this size cannot have too many keys or items, so it is decoded without counting them."""

_ESCAPED_LETTER = re.compile(rb"\\u00[46]")
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def validate_content_encoding(encodings: Iterable[bytes], body: bytes) -> None:
    """Reject a compressed `body`, in which an app could read another model or a far longer prompt."""
    # An outer middleware may have decompressed it and left the header. Only gzip can be detected reliably.
    allowed = (b"", b"identity") if body.startswith(b"\x1f\x8b") else (b"", b"identity", b"gzip")
    if body and any(encoding.strip().lower() not in allowed for encoding in encodings):
        message = "The request's body is compressed. Send it uncompressed, with no Content-Encoding."
        raise GatewayError(415, "unsupported_encoding", message, headers=[(b"accept-encoding", b"identity")])


def rewrite_body(body: bytes, changes: Mapping[str, object], *, ask_usage: bool = False) -> bytes:
    """Return a parsed `body` with `changes` applied and each top-level key once. None removes a key."""
    # Some servers use the first of two keys, and some ignore case. Neither may read another model.
    fields: dict[str, Any] = decode_fields(body)
    for name in [name for name in fields if name != "model" and name[:6].lower() == "model"]:
        del fields[name]
    for name, value in changes.items():
        if value is None:
            fields.pop(name, None)
        else:
            fields[name] = value
    if ask_usage:
        options = fields.get("stream_options")
        is_object = type(options) is Raw and memoryview(options)[0] == ord("{")
        existing = decode_fields(fields["stream_options"]) if is_object else {}
        fields["stream_options"] = {**existing, "include_usage": True}
    return msgspec.json.encode(fields)


def may_contain_model_key(body: bytes, expected_count: int) -> bool:
    """Return whether `body` could have over `expected_count` `model` keys, in any case or with escapes."""
    if body.lower().count(b'"model"') > expected_count:
        return True
    return b"\\" in body and _ESCAPED_LETTER.search(body) is not None


def decode_fields(document: bytes | Raw) -> dict[str, Raw]:
    """Return the top-level fields of an object, or raise a 400."""
    try:
        if len(document) <= MAX_UNCHECKED_BYTES:
            return _decode_fields(document)
        return {str(key): value for key, value in decoding.decode_object(document, _MAX_KEYS)[0].items()}
    except decoding.TooManyItemsError:
        message = f"The body or its stream_options has over {_MAX_KEYS:,} keys, or a very long one."
        raise GatewayError(400, "too_many_keys", message) from None
    except decoding.DECODE_ERRORS:  # a key that is not UTF-8, which decoding only the known fields skipped
        raise decoding.build_invalid_json_error() from None
