"""Read-only reports: `gateway.metrics`, `gateway.usage`, `gateway.statements` and `gateway.audit`."""

from collections.abc import Sequence
from datetime import date, datetime
from operator import attrgetter
from typing import TypedDict, Unpack

from gateway_client._operation import Resource, operation, paginated
from gateway_client._sender import AnySender, RequestSpec
from gateway_client.wire.base import Instant, Page
from gateway_client.wire.metrics import Load, Metrics, RecentCaller, ShadowHit, Step
from gateway_client.wire.usage import AuditEntry, Dimension, Statement, UsageRow


class StatementFilters(TypedDict, total=False):
    """A `month` such as "2027-01", or UTC days from `start` to `end`, exclusive. Defaults to this month."""

    month: str | None
    start: date | None
    end: date | None
    workspace: str | None


class UsageFilters(StatementFilters, total=False):
    """The period, and names that must match exactly."""

    principal: str | None
    service: str | None
    endpoint: str | None


class MetricsResource[SenderT: AnySender](Resource[SenderT]):
    """Traffic, summed over all workers. `step` defaults to the finest retained one that fits the range."""

    @operation
    def service(
        self, name: str, *, start: Instant | None = None, end: Instant | None = None, step: Step | None = None
    ) -> RequestSpec[Metrics]:
        """Return a service's metrics, by default for the last 60 minutes."""
        return self._build_range_spec(("services", name, "metrics"), Metrics, start, end, step)

    @operation
    def endpoint(
        self, name: str, *, start: Instant | None = None, end: Instant | None = None, step: Step | None = None
    ) -> RequestSpec[Metrics]:
        """Return an endpoint's metrics and utilization, by default for the last 60 minutes."""
        return self._build_range_spec(("endpoints", name, "metrics"), Metrics, start, end, step)

    @operation
    def load(
        self, name: str, *, start: Instant | None = None, end: Instant | None = None, step: Step | None = None
    ) -> RequestSpec[Load]:
        """Return an endpoint's offered load, served or not, by default for the last 14 days."""
        return self._build_range_spec(("endpoints", name, "load"), Load, start, end, step)

    @paginated
    def callers(self, service: str, *, minutes: int | None = None) -> RequestSpec[Page[RecentCaller]]:
        """List the principals that used `service` in the last `minutes` (10), by descending token count."""
        segments = ("services", service, "callers")
        return self._build_spec("GET", segments, Page[RecentCaller], params={"minutes": minutes})

    @paginated
    def shadow_hits(self, service: str, *, days: int | None = None) -> RequestSpec[Page[ShadowHit]]:
        """List principals that shadow limits would have denied in the last `days` (7), most hits first."""
        segments = ("services", service, "shadow-hits")
        return self._build_spec("GET", segments, Page[ShadowHit], params={"days": days})

    def _build_range_spec[T](
        self, segments: tuple[str, ...], body_type: type[T], start: object, end: object, step: Step | None
    ) -> RequestSpec[T]:
        params = {}
        for name, value in ("start", start), ("end", end):
            if isinstance(value, datetime) and value.utcoffset() is not None:
                params[name] = value.isoformat()
            elif value is not None:
                raise ValueError(f"{name} must be a datetime with a time zone, such as datetime.now(UTC).")
        return self._build_spec("GET", segments, body_type, params={**params, "step": step})


class UsageResource[SenderT: AnySender](Resource[SenderT]):
    """Tokens and cost. Another principal's usage requires MANAGE on the service."""

    @paginated
    def list(
        self, by: Dimension | Sequence[Dimension] = "principal", **filters: Unpack[UsageFilters]
    ) -> RequestSpec[Page[UsageRow]]:
        """List one row for each group of `by` that has usage."""
        return self._build_spec("GET", ("usage",), Page[UsageRow], params={"by": by, **filters})

    @operation
    def csv(
        self, by: Dimension | Sequence[Dimension] = "principal", **filters: Unpack[UsageFilters]
    ) -> RequestSpec[str]:
        """Return the rows of `list` as CSV text."""
        params = {"by": by, **filters}
        return self._build_spec("GET", ("usage.csv",), str, parse=attrgetter("text"), params=params)


class StatementsResource[SenderT: AnySender](Resource[SenderT]):
    """The chargeback statements of workspaces."""

    @paginated
    def list(self, **filters: Unpack[StatementFilters]) -> RequestSpec[Page[Statement]]:
        """List the statement of each workspace that is visible to the principal."""
        return self._build_spec("GET", ("statements",), Page[Statement], params=filters)

    @operation
    def get(
        self, workspace: str, *, month: str | None = None, start: date | None = None, end: date | None = None
    ) -> RequestSpec[Statement]:
        """Return the statement of `workspace`."""
        params = {"workspace": workspace, "month": month, "start": start, "end": end}
        spec = self._build_spec("GET", ("statements",), Page[Statement], params=params)
        return spec.map_result(lambda page: page.items[0])

    @operation
    def csv(self, **filters: Unpack[StatementFilters]) -> RequestSpec[str]:
        """Return the statements' line items as CSV text."""
        return self._build_spec("GET", ("statements.csv",), str, parse=attrgetter("text"), params=filters)


class AuditResource[SenderT: AnySender](Resource[SenderT]):
    """The log of every change made through the management API."""

    @paginated
    def list(
        self, *, principal: str | None = None, action: str | None = None, target: str | None = None
    ) -> RequestSpec[Page[AuditEntry]]:
        """List the entries that match all the given filters."""
        params = {"principal": principal, "action": action, "target": target}
        return self._build_spec("GET", ("audit",), Page[AuditEntry], params=params)
