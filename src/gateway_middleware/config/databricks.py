"""Conversion of a Databricks rate-limit list, in the current or the legacy format, to a service's limits."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gateway_middleware.config.decode import decode_value
from gateway_middleware.config.rates import PER_MINUTE_KEY
from gateway_middleware.config.schema import Count, Table
from gateway_middleware.config.validation import validate_name_length
from gateway_middleware.errors import ConfigError, suggest_name

_LEVELS = {
    "RATE_LIMIT_KEY_SERVICE": "service",
    "RATE_LIMIT_KEY_USER_DEFAULT": "default_user",
    "RATE_LIMIT_KEY_USER": "users",
    "RATE_LIMIT_KEY_SERVICE_PRINCIPAL": "service_principals",
    "RATE_LIMIT_KEY_USER_GROUP": "groups",
    "endpoint": "service",
    "user": "users",
    "service_principal": "service_principals",
    "user_group": "groups",
}
_PERIODS = {
    "RATE_LIMIT_RENEWAL_PERIOD_MINUTE": "minute",
    "RATE_LIMIT_RENEWAL_PERIOD_HOUR": "hour",
    "minute": "minute",
}

INVALID_NAME_CHARACTERS = re.compile(r"\$\{|[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
"""Control characters, surrogates, and `${`, which the config would expand to a different name."""

LimitPath = tuple[str, ...]
"""A limit's key path relative to `limits`: `(level,)` or `(level, principal)`."""


class ImportedService(NamedTuple):
    """The settings of a service that its Databricks JSON specifies."""

    name: str | None
    is_mcp: bool
    limits: dict[LimitPath, dict[str, int | str]]


class _RateLimitEntry(Table, frozen=True, kw_only=True):
    key: str | None = None
    renewal_period: str | None = None
    principal: str | None = None
    requests: Count | None = None
    calls: Count | None = None
    tokens: Count | None = None


def parse_rate_limits(data: bytes) -> ImportedService:
    """Parse `data`, the JSON of a rate-limit list or of its endpoint or service, or raise `ConfigError`."""
    try:
        document = json.loads(data, object_pairs_hook=_build_unique_object)
    except json.JSONDecodeError as error:
        raise ConfigError(f"is not JSON. {error}. Pass the response of the Databricks API or CLI.") from None
    except UnicodeDecodeError:
        raise ConfigError("is not UTF-8. Save it again with the UTF-8 encoding.") from None
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError("has a number that is too long to be a limit. Remove it.") from None
    except RecursionError:
        raise ConfigError("is nested too deeply to be a rate-limit list.") from None

    amounts: dict[LimitPath, dict[str, dict[str, int]]] = {}
    for key_path, entries in _find_rate_limit_lists(document).items():
        if not isinstance(entries, list):
            raise ConfigError(f"{key_path}: expected a list. Put the limits in square brackets.")
        for index, entry in enumerate(entries):
            _add_entry(amounts, entry, f"{key_path}[{index}]")
    level_order = list(_LEVELS.values())
    paths = sorted(amounts, key=lambda path: level_order.index(path[0]))
    limits = {path: _build_limit_table(amounts[path]) for path in paths}
    name = document.get("name") if isinstance(document, dict) else None
    if not isinstance(name, str):
        return ImportedService(None, False, limits)
    return ImportedService(name.rpartition("/")[2], name.startswith("mcp-services/"), limits)


def _build_unique_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields and fields[name] != value:
            raise ConfigError(f"{ascii(name)[1:-1]}: is given twice, with different values. Keep one.")
        fields[name] = value
    return fields


def _find_rate_limit_lists(document: object) -> dict[str, object]:
    if isinstance(document, list):
        return {"rate_limits": document}
    lists = {}
    if isinstance(document, dict):
        parents = {"": document, "config.": document.get("config"), "ai_gateway.": document.get("ai_gateway")}
        lists = {
            f"{prefix}rate_limits": parent["rate_limits"]
            for prefix, parent in parents.items()
            if isinstance(parent, dict) and parent.get("rate_limits") is not None
        }
    if not lists:
        raise ConfigError(
            "has no rate_limits. Pass the list itself, or one endpoint or service that has it "
            "at the top, under config or under ai_gateway."
        )
    return lists


def _add_entry(amounts: dict[LimitPath, dict[str, dict[str, int]]], fields: object, key_path: str) -> None:
    if isinstance(fields, dict):
        if fields.get("key") == "RATE_LIMIT_KEY_REQUEST_TAG":
            raise ConfigError(f"{key_path}.key: there are no limits by request tag here. Remove this entry.")
        # Terraform and some SDKs serialize unset fields.
        fields = {name: value for name, value in fields.items() if value not in (None, "")}
    entry = decode_value(fields, _RateLimitEntry, key_path, expand_variables=False)
    if entry.renewal_period is None:
        raise ConfigError(f"{key_path}.renewal_period: missing. Set it to one of: {', '.join(_PERIODS)}.")
    period = _parse_enum(_PERIODS, entry.renewal_period, f"{key_path}.renewal_period")
    limit = amounts.setdefault(_parse_limit_path(entry, key_path), {})
    counts = [("requests", entry.requests), ("requests", entry.calls), ("tokens", entry.tokens)]
    if all(count is None for _, count in counts):
        raise ConfigError(f"{key_path}: limits nothing. Set requests, calls or tokens: 0 means no access.")
    for dimension, count in counts:
        if count is not None:
            # Databricks applies every entry, so the minimum for a period is the effective limit.
            periods = limit.setdefault(dimension, {})
            periods[period] = min(count, periods.get(period, count))


def _parse_limit_path(entry: _RateLimitEntry, key_path: str) -> LimitPath:
    key, principal = entry.key, entry.principal
    if key is None and entry.renewal_period != "minute":
        keys = ", ".join(name for name in _LEVELS if name.isupper())
        raise ConfigError(f"{key_path}.key: missing. Set it to one of: {keys}.")
    # In the legacy format, `key` defaults to "endpoint", and "user" without a principal means every user.
    level = _parse_enum(_LEVELS, key or "endpoint", f"{key_path}.key")
    if key == "user" and principal is None:
        level = "default_user"
    if level in ("service", "default_user"):
        if principal is not None:
            raise ConfigError(
                f"{key_path}.principal: this key applies to every principal. Remove it, or change the key."
            )
        return (level,)
    if principal is None:
        raise ConfigError(f"{key_path}.principal: missing. Set it to the principal of the {key} limit.")
    validate_name_length(principal, f"{key_path}.principal")
    if INVALID_NAME_CHARACTERS.search(principal):
        raise ConfigError(
            f"{key_path}.principal: {principal!r} is not a valid name. Use printable text with no ${{."
        )
    return level, principal


def _parse_enum(choices: Mapping[str, str], value: str, key_path: str) -> str:
    if value not in choices:
        case_matches = [choice for choice in choices if choice.lower() == value.lower()]
        hint = f"Did you mean {case_matches[0]!r}?" if case_matches else suggest_name(value, choices)
        raise ConfigError(f"{key_path}: unknown value {value!r}. {hint}")
    return choices[value]


def _build_limit_table(amounts: dict[str, dict[str, int]]) -> dict[str, int | str]:
    table: dict[str, int | str] = {}
    for dimension, periods in sorted(amounts.items()):
        if list(periods) == ["minute"]:
            table[PER_MINUTE_KEY[dimension]] = periods["minute"]
        else:
            rates = sorted(periods.items(), reverse=True)
            table[dimension] = "; ".join(f"{count}/{period}" for period, count in rates)
    return table
