"""Parsing and validating a request into an operation's typed arguments."""

import re
from collections.abc import Mapping
from typing import Any, get_args

import msgspec
from starlette.requests import HTTPConnection

from gateway_client.wire.errors import Code
from gateway_client.wire.limits import Level
from gateway_client.wire.reservations import Renewal
from gateway_middleware.errors import GatewayError, build_api_error, suggest_name
from gateway_middleware.management.context import build_field_error

IDEMPOTENCY_KEY_PATTERN = re.compile(r"[ -~]{1,255}")

_NAME_HINT = "Use 1 to 256 characters, with no control characters."
_FIELD_ERRORS = {
    "units": (Code.INVALID_UNITS, " Units come in steps of the model's unit_step, from its min_units."),
    "term_months": (Code.UNKNOWN_TERM, " Use one of the model's terms."),
    "unit_price": (Code.INVALID_VALUE, ' Send an amount such as "60.00".'),
}
_FIELD_PATTERN = re.compile(r"(?:unknown|missing required) field `(.*)`$|`\$\.(\w+)[^`]*`$", re.DOTALL)


def parse_arguments(
    types: Mapping[str, Any], path_params: Mapping[str, str], request: HTTPConnection, body: bytes
) -> dict[str, Any]:
    """Return the keyword arguments of an operation whose parameters have the given `types`."""
    if "principal" in path_params and request.scope["path"].endswith("/"):
        # Routing ignores a trailing slash, but dropping it here would name another principal.
        path_params = {**path_params, "principal": f"{path_params['principal']}/"}
    arguments = {name: _parse_path_parameter(name, value, types[name]) for name, value in path_params.items()}
    if "body" in types:
        arguments["body"] = _parse_body(body, types["body"])
    if "query" in types:
        arguments["query"] = _parse_query(request, types["query"])
    if "if_match" in types:
        arguments["if_match"] = request.headers.get("if-match")
    return arguments


def parse_idempotency_key(request: HTTPConnection) -> str | None:
    key = request.headers.get("idempotency-key")
    if key is not None and not IDEMPOTENCY_KEY_PATTERN.fullmatch(key):
        message = "expected 1 to 255 printable ASCII characters, such as a UUID."
        raise build_field_error("Idempotency-Key", message)
    return key


def _parse_path_parameter(name: str, value: str, value_type: Any) -> object:
    try:
        return msgspec.convert(value, value_type)
    except msgspec.ValidationError:
        fix = suggest_name(value[:200], get_args(value_type)) if value_type is Level else _NAME_HINT
        raise build_field_error(name, f"{value[:200]!r} cannot be used. {fix}") from None


def _parse_body(body: bytes, body_type: type[msgspec.Struct]) -> object:
    # Only a renewal may have no body. Elsewhere it would mean, for example, a limit with no cap.
    if not body and body_type is Renewal:
        return Renewal()
    try:
        return msgspec.convert(_JSON_DECODER.decode(body), body_type)
    except msgspec.ValidationError as error:
        raise _build_validation_error(error, body_type) from None
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        message = "The body is not valid JSON. Send one object, in UTF-8."
        raise build_api_error(Code.INVALID_JSON, message) from None


def _parse_number(text: str) -> float:
    """Return an integral number such as 50.0 as an int, because JSON Schema counts it as an integer."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


_JSON_DECODER = msgspec.json.Decoder(float_hook=_parse_number)


def _parse_query(request: HTTPConnection, query_type: type[msgspec.Struct]) -> object:
    query, fields = request.query_params, msgspec.structs.fields(query_type)
    list_fields = {field.name for field in fields if isinstance(field.default, tuple)}
    values = {key: query.getlist(key) if key in list_fields else value for key, value in query.items()}
    return convert_fields(values, query_type)


def convert_fields[S: msgspec.Struct](values: Mapping[str, object], struct_type: type[S]) -> S:
    """Return the query or form `values` as a `struct_type`, or raise an error that names the field."""
    try:
        return msgspec.convert(values, struct_type, strict=False)
    except msgspec.ValidationError as error:
        raise _build_validation_error(error, struct_type) from None


def _build_validation_error(error: Exception, struct_type: type[msgspec.Struct]) -> GatewayError:
    """Return the API error for a msgspec `error` in decoding `struct_type`, naming the field."""
    match = _FIELD_PATTERN.search(str(error))
    if match is None:
        return build_api_error(Code.INVALID_VALUE, f"{error}.")
    if match[2]:
        problem = str(error).rpartition(" - at ")[0][:300]
        if "matching regex" in problem:
            problem = (
                "Use letters, digits, '.', '_' and '-', starting with a letter or digit"
                if match[2] == "name"
                else "Remove its control characters"
            )
        code, fix = _FIELD_ERRORS.get(match[2], (Code.INVALID_VALUE, ""))
        return build_field_error(match[2], f"{problem}.{fix}", code)
    name, field_names = match[1][:200], struct_type.__struct_fields__
    problem = "is missing." if name in field_names else f"unknown key. {suggest_name(name, field_names)}"
    return build_field_error(name, problem)
