"""Parsing retry and rate limit headers. Invalid values are ignored."""

import math
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

# `{}` is "limit", "remaining" or "reset". The gateway's and OpenAI's headers take precedence.
_HEADER_TEMPLATES = {
    "requests": (
        "x-ratelimit-{}-requests",
        "anthropic-ratelimit-requests-{}",
        "x-ratelimit-{}",
        "ratelimit-{}",
    ),
    "tokens": ("x-ratelimit-{}-tokens", "anthropic-ratelimit-tokens-{}"),
}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = r"(\d+(?:\.\d+)?)(ms|s|m|h|d)"
# No window lasts thirty years, so a reset value this large is a Unix timestamp.
_MIN_UNIX_TIMESTAMP = 1e9


class RateLimitWindow(NamedTuple):
    """One limit as a response reports it. `reset` is the seconds until all of it is available again."""

    limit: float
    remaining: float
    reset: float


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from `retry-after-ms` or `retry-after`, unless it is missing or past."""
    if (milliseconds := _parse_number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _parse_number(value)) is not None:
        return seconds
    if (retry_at := _parse_timestamp(value)) is None:
        return None
    # Prefer the server's `date` header, because the local clock may be skewed.
    delay = retry_at - (_parse_timestamp(headers.get("date", "")) or time.time())
    return delay if delay >= 0 else None


def parse_rate_limit_windows(headers: Mapping[str, str]) -> dict[str, RateLimitWindow]:
    """Return the windows whose limit, remaining and reset headers are all valid, by dimension."""
    windows = {}
    for dimension, templates in _HEADER_TEMPLATES.items():
        for template in templates:
            if not (limit := _parse_number(headers.get(template.format("limit"), ""))):
                continue
            remaining = _parse_number(headers.get(template.format("remaining"), ""))
            reset = _parse_reset(headers.get(template.format("reset"), ""))
            if remaining is not None and reset is not None:
                windows[dimension] = RateLimitWindow(limit, remaining, reset)
                break
    return windows


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _parse_timestamp(text: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        try:
            parsed = parse(text)
        except ValueError, OverflowError:
            continue
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    return None


def _parse_reset(text: str) -> float | None:
    if re.fullmatch(f"(?:{_DURATION_PATTERN})+", text):
        components = re.findall(_DURATION_PATTERN, text)
        seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in components)
        return seconds if seconds < math.inf else None
    number = _parse_number(text)
    if number is not None and number < _MIN_UNIX_TIMESTAMP:
        return number
    reset_at = number or _parse_timestamp(text)
    return None if reset_at is None else max(reset_at - time.time(), 0)
