"""A gateway whose reserved capacity overflows to an endpoint with example prices, and telemetry readers."""

import csv
from io import StringIO

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway_middleware import Principal
from gateway_middleware.events import RequestFinished
from gateway_middleware.usage import Usage
from tests.support.formats import make_completion
from tests.support.managed_gateway import ADMIN

DAY = 86_400
SHARED = {"shared": {"price": {"input": "0.50", "cached": "0.05", "output": "1.50"}}}
ROUTE = ["reserved:llama-4", "shared"]


@pytest.fixture
def priced_gateway(open_managed_gateway):
    return open_managed_gateway(route=ROUTE, endpoints=SHARED)


@pytest.fixture
def budgeted_gateway(open_managed_gateway, database, tmp_path):
    """`priced_gateway` with daily budgets of 1 for `shared` and 20 for the workspace `research`."""
    top_level = {
        "storage": {"dir": str(tmp_path), "ledger": database.url},
        "workspaces": {"research": {"members": ["group:research"], "budget": "20/day"}},
    }
    return open_managed_gateway(
        route=ROUTE, endpoints={"shared": {**SHARED["shared"], "budget": "1/day"}}, top_level=top_level
    )


async def send_usage(managed_gateway, input_tokens, output_tokens, cached=0, principal="alice"):
    """Send one request that reports this usage, and return the endpoint that served it."""
    managed_gateway.model.enqueue_responses(make_completion(input_tokens, output_tokens, cached))
    response = await managed_gateway.chat(principal, max_tokens=1)
    assert response.status == 200, response
    return response.endpoint


def record_event(managed_gateway, principal="alice", *, at=None, **fields):
    """Record an event directly, for principals and timestamps that a test request cannot produce."""
    fields = {"endpoint": "shared", "usage": Usage(10, 5), **fields}
    principal = Principal(principal) if isinstance(principal, str) else principal
    managed_gateway.app.gateway.metrics.record(
        RequestFinished(at or managed_gateway.clock(), "chat", principal, "shared", 200, **fields)
    )


async def get_metric_totals(managed_gateway, resource="services/chat", query="", **options):
    return (await managed_gateway.request_json("GET", f"/{resource}/metrics?{query}", **options))["total"]


async def get_csv_rows(managed_gateway, path, **options):
    response = await managed_gateway.request_api("GET", path, **options)
    assert (response.status, response.headers["content-type"]) == (200, "text/csv; charset=utf-8"), response
    return list(csv.DictReader(StringIO(response.body.decode())))


def parse_samples(text):
    """Return each sample's value, keyed by its name and its label values sorted by label name."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def scrape_metrics(managed_gateway, principal=ADMIN):
    response = await managed_gateway.request("/gateway/metrics", method="GET", principal=principal)
    assert response.status == 200, response
    return parse_samples(response.body.decode())


def select_fields(row, *keys):
    return tuple(row[key] for key in keys)
