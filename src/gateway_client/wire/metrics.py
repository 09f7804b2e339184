"""The metrics of a service or an endpoint, summed over all workers."""

from datetime import datetime
from typing import Literal

from msgspec import field

from gateway_client.wire.base import ResponseBody

Step = Literal["minute", "hour", "day"]


class Percentiles(ResponseBody, frozen=True, kw_only=True):
    """Percentiles in seconds, each within 1% of the exact value."""

    p50: float
    p90: float
    p95: float
    p99: float


class MetricsPoint(ResponseBody, frozen=True, kw_only=True):
    """The requests that arrived in the interval that starts `at`.

    `requests` includes `refusals`, the denied requests, which an endpoint counts if it was the primary.
    `overflow` counts requests sent to a fallback, and `overflow_in` those that an endpoint received as one.
    `latency` and `time_to_first_token` cover successful responses, and `wait` covers queued requests. Each is
    null if it has no samples. `coverage_used` is an endpoint's utilization, or null if that is undefined.
    `served_by_endpoint` is set for a service, and uses the endpoint names of its route.
    """

    at: datetime
    requests: int = 0
    requests_per_minute: float = 0
    errors: int = 0
    refusals: int = 0
    refusals_by_code: dict[str, int] = field(default_factory=dict)
    overflow: int = 0
    overflow_by_reason: dict[str, int] = field(default_factory=dict)
    overflow_in: int = 0
    served_by_endpoint: dict[str, int] = field(default_factory=dict)
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    weighted_tokens: float = 0
    coverage_used: float | None = None
    critical: int = 0
    critical_overflow: int = 0
    critical_refusals: int = 0
    requests_by_choice: dict[str, int] = field(default_factory=dict)
    waits: int = 0
    shadow_hits: int = 0
    shadow_hits_by_level: dict[str, int] = field(default_factory=dict)
    latency: Percentiles | None = None
    time_to_first_token: Percentiles | None = None
    wait: Percentiles | None = None


class Metrics(ResponseBody, frozen=True, kw_only=True):
    """One point per `step` from `start` to `end`, including empty ones, and their `total`."""

    name: str
    step: Step
    start: datetime
    end: datetime
    items: tuple[MetricsPoint, ...]
    total: MetricsPoint
    coverage_drops_at: datetime | None = None


class LoadPoint(ResponseBody, frozen=True, kw_only=True):
    """An endpoint's offered load, served or not, in the interval that starts `at`.

    `refused` counts the `requests` that were denied for lack of capacity. Their token counts are unknown, so
    they are assigned the mean of the others.
    """

    at: datetime
    requests: int
    refused: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int


class Load(ResponseBody, frozen=True, kw_only=True):
    """One point for each `step` from `start` to `end` that had requests."""

    name: str
    step: Step
    start: datetime
    end: datetime
    items: tuple[LoadPoint, ...]


class RecentCaller(ResponseBody, frozen=True, kw_only=True):
    """A principal that recently sent requests to a service."""

    principal: str
    kind: Literal["user", "service_principal"]
    groups: tuple[str, ...]
    requests: int
    refusals: int
    tokens: int


class ShadowHit(ResponseBody, frozen=True, kw_only=True):
    """The number of a principal's requests that the shadow limits at one level would have denied."""

    principal: str
    kind: Literal["user", "service_principal"]
    level: str
    requests: int
    last_at: datetime
