"""The report pages: traffic charts, usage and chargeback statements, also as CSV, and the audit log."""

from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Literal
from urllib.parse import quote

from msgspec import Struct
from starlette.responses import Response

from gateway_client.wire.metrics import Metrics, Percentiles, Step
from gateway_middleware.console.pages.endpoints import load_endpoint_summary
from gateway_middleware.console.rendering import Chart
from gateway_middleware.console.request import AuthenticatedRequest
from gateway_middleware.management.audit import AuditQuery, list_audit_entries
from gateway_middleware.management.metrics import Period, get_endpoint_metrics, get_service_metrics
from gateway_middleware.management.services import get_service
from gateway_middleware.management.statements import StatementQuery, export_statements, list_statements
from gateway_middleware.management.usage import UsageQuery, export_usage, list_usage

_PERIODS: dict[str, tuple[timedelta, Step]] = {
    "1h": (timedelta(hours=1), "minute"),
    "6h": (timedelta(hours=6), "minute"),
    "24h": (timedelta(days=1), "minute"),
    "7d": (timedelta(days=7), "hour"),
    "30d": (timedelta(days=30), "hour"),
}
_PERCENTILE_TITLES = {
    "latency": "Latency",
    "time_to_first_token": "Time to first token",
    "wait": "Queue time",
}


class _MetricsQuery(Struct, frozen=True):
    period: Literal["1h", "6h", "24h", "7d", "30d"] = "1h"


async def show_endpoint_metrics(request: AuthenticatedRequest, name: str) -> Response:
    summary = await load_endpoint_summary(request, name)
    result = await get_endpoint_metrics(request.operation_context, name, _parse_period(request))
    charts = _build_charts(result, "Served or denied")
    return request.render_page("metrics", summary=summary, metrics=result, charts=charts)


async def show_service_metrics(request: AuthenticatedRequest, name: str) -> Response:
    service = await get_service(request.operation_context, name)
    result = await get_service_metrics(request.operation_context, name, _parse_period(request))
    charts = _build_charts(result, "All")
    return request.render_page("metrics", service=service, metrics=result, charts=charts)


def _parse_period(request: AuthenticatedRequest) -> Period:
    duration, step = _PERIODS[request.parse_fields(_MetricsQuery).period]
    return Period(start=request.context.now - duration, step=step)


def _build_charts(metrics: Metrics, requests_label: str) -> list[Chart]:
    """Return the charts that have data. `requests_label` names the requests that `metrics` counts."""
    points, total, step = metrics.items, metrics.total, metrics.step
    times = [point.at.timestamp() for point in points]
    charts: list[Chart] = []

    def add_counts(title: str, **labels: str) -> None:
        lines = {label: list(map(attrgetter(name), points)) for name, label in labels.items()}
        charts.append(Chart(f"{title} per {step}", times, dict(lines)))

    def add_breakdown(title: str, name: str) -> None:
        counts = list(map(attrgetter(name), points))
        lines = {kind: [count.get(kind, 0) for count in counts] for kind in sorted(getattr(total, name))}
        charts.append(Chart(title, times, dict(lines)))

    add_counts("Requests", requests=requests_label, overflow="Overflowed", refusals="Denied", errors="Errors")
    add_counts("Tokens", input_tokens="Input", output_tokens="Output", cached_tokens="Cached")
    if len(total.served_by_endpoint) > 1:
        add_breakdown(f"Requests served per {step}, by endpoint", "served_by_endpoint")
    if total.requests_by_choice:
        add_breakdown(f"Requests per {step} that selected a capacity type", "requests_by_choice")
    if total.coverage_used is not None:
        utilization = [point.coverage_used for point in points]
        charts.append(Chart("Coverage utilization", times, {"Used": utilization}, "ratio"))
    for name, title in _PERCENTILE_TITLES.items():
        if getattr(total, name):
            values, ranks = list(map(attrgetter(name), points)), Percentiles.__struct_fields__
            lines = {rank: [value and getattr(value, rank) for value in values] for rank in ranks}
            charts.append(Chart(title, times, dict(lines), "seconds"))
    if total.critical:
        labels = {"critical_overflow": "Overflowed", "critical_refusals": "Denied"}
        add_counts("Critical requests", critical=requests_label, **labels)
    if total.shadow_hits:
        add_counts("Shadow limit hits", shadow_hits="Would have been denied")
    return charts


async def show_usage(request: AuthenticatedRequest) -> Response:
    """Show a month's tokens and cost, by one or two dimensions."""
    by = list(dict.fromkeys(filter(None, [request.get_text("by") or "principal", request.get_text("then")])))
    month = _get_month(request)
    parse_query = partial(request.parse_fields, UsageQuery, by=by, month=month)
    if request.get_text("format") == "csv":
        text = await export_usage(request.operation_context, parse_query())
        return _build_csv_response(text, f"usage-{month}")
    rows = await list_usage(request.operation_context, parse_query(limit=50))
    return request.render_page("usage", rows=rows, by=by, form={**request.fields, "month": month})


async def show_statements(request: AuthenticatedRequest) -> Response:
    """Show each workspace's total for a month, or one workspace's full statement."""
    month = _get_month(request)
    parse_query = partial(request.parse_fields, StatementQuery, month=month)
    if request.get_text("format") == "csv":
        text = await export_statements(request.operation_context, parse_query())
        return _build_csv_response(text, f"statements-{month}")
    page = await list_statements(request.operation_context, parse_query(limit=25))
    return request.render_page("statements", statements=page, form={**request.fields, "month": month})


def _get_month(request: AuthenticatedRequest) -> str:
    return request.get_text("month") or f"{request.context.now:%Y-%m}"


def _build_csv_response(text: str, name: str) -> Response:
    headers = {"content-disposition": f'attachment; filename="{quote(name)}.csv"'}
    return Response(text, headers=headers, media_type="text/csv")


async def show_audit_log(request: AuthenticatedRequest) -> Response:
    log = await list_audit_entries(request.operation_context, request.parse_fields(AuditQuery, limit=50))
    return request.render_page("audit", log=log)
