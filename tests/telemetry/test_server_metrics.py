"""Prometheus metrics for a gateway with no ledger."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import httpx
import pytest

from gateway_middleware.telemetry import metrics
from tests.support.clock import wait_until
from tests.support.gateway import GatewayHarness, make_chat_config
from tests.support.processes import (
    ServerProcess,
    build_gunicorn_command,
    build_uvicorn_command,
    send_concurrent_requests,
)
from tests.support.traffic import SHARED, parse_samples, record_event, scrape_metrics, send_usage

REQUESTS = "gateway_service_requests_total", "chat", "200"
ENDPOINTS = {"shared": {**SHARED["shared"], "tpm": 1000}}
SERVER_CONFIG = """
scrapers = ["erin"]
identity = "tests.telemetry.identity:identify_as_erin"
services.chat = {}
"""


@pytest.fixture
async def open_gateway(clock):
    gateways = []

    def open_gateway(config=None, **top_level):
        top_level = {"scrapers": ["erin"], **top_level}
        config = config or make_chat_config(route=["shared"], endpoints=ENDPOINTS, top_level=top_level)
        gateways.append(GatewayHarness(config, clock=clock))
        return gateways[-1]

    yield open_gateway
    for gateway in gateways:
        await gateway.app.gateway.close()


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """The shared directory of a server that this process appears to be a worker of."""
    directory = tmp_path / "server"
    directory.mkdir()
    monkeypatch.setattr(metrics, "is_server_worker", lambda: True)
    monkeypatch.setattr(metrics, "get_server_directory", lambda: directory)
    return directory


async def test_samples_are_the_same_with_and_without_ledger(open_gateway, clock, tmp_path):
    without_ledger, with_ledger = gateways = open_gateway(), open_gateway(storage={"dir": str(tmp_path)})
    for gateway in gateways:
        record_event(gateway, latency=0.7, time_to_first_token=0.2, queue_seconds=1.0, shadow_levels=["user"])
        record_event(gateway, "bob", overflow_reason="capacity", is_critical=True, capacity_type="shared")
    clock.advance(120)
    for gateway in gateways:
        record_event(gateway, endpoint=None, usage=None, error_code="capacity_exceeded")
    samples = await scrape_metrics(without_ledger)
    assert samples == await scrape_metrics(with_ledger)
    assert (samples[REQUESTS], samples["gateway_endpoint_coverage_used_ratio", "shared"]) == (3, 0.03)
    assert without_ledger.app.gateway.ledger is None


async def test_only_scrapers_may_scrape_and_no_api_is_mounted(open_gateway):
    gateway = open_gateway()
    for principal, status in ("erin", 200), ("alice", 403), (None, 401):
        assert (await gateway.request("/gateway/metrics", method="GET", principal=principal)).status == status
    await gateway.request("/gateway/api/usage", method="GET", principal="erin")
    assert gateway.model.request_count == 1


async def test_other_paths_and_methods_under_metrics_are_not_found(open_gateway):
    gateway = open_gateway()
    for method, path in ("GET", "/gateway/metrics/other"), ("POST", "/gateway/metrics"):
        response = await gateway.request(path, method=method, principal="erin")
        assert (response.status, response.error["code"]) == (404, "not_found")


def test_scrape_imports_no_sql_library():
    program = textwrap.dedent("""
        import asyncio, sys
        from tests.support.gateway import GatewayHarness, make_chat_config

        async def main():
            gateway = GatewayHarness(make_chat_config(top_level={"scrapers": ["erin"]}))
            await gateway.chat()
            response = await gateway.request("/gateway/metrics", method="GET", principal="erin")
            print(response.status, sorted({"sqlalchemy", "alembic"} & set(sys.modules)))

        asyncio.run(main())
    """)
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "200 []\n"


async def test_config_reload_registers_and_removes_sink(open_gateway, tmp_path):
    config_path = tmp_path / "gateway.toml"
    config = 'keys = { erin.key = "erin-key", alice.key = "alice-key" }\nservices.chat = {}\n'
    config_path.write_text(config)
    harness = open_gateway(config_path)
    gateway = harness.app.gateway

    config_path.write_text(config + 'scrapers = ["erin"]')
    await wait_until(lambda: gateway.get_snapshot().config.scrapers)
    await send_usage(harness, 1, 1)
    assert (await scrape_metrics(harness))[REQUESTS] == 1

    config_path.write_text(config)
    await wait_until(lambda: not gateway.get_snapshot().config.scrapers)
    assert gateway.sinks.request_finished == []


async def test_gateways_with_same_config_have_separate_totals(server_directory, open_gateway):
    first, second = open_gateway(), open_gateway()
    record_event(first)
    assert [(await scrape_metrics(gateway))[REQUESTS] for gateway in (first, second)] == [1, 0]


async def test_shared_file_size_is_independent_of_uptime_and_principals(
    server_directory, open_gateway, clock
):
    gateway, sizes = open_gateway(), []
    for index in range(100):
        record_event(gateway, f"principal-{index}")
        gateway.app.gateway.metrics.flush()
        sizes.append(sum(path.stat().st_size for path in server_directory.glob("*.msgpack")))
        clock.advance(60)
    assert 0 < sizes[-1] < 1.2 * sizes[5]
    assert (await scrape_metrics(gateway))[REQUESTS] == 100


async def test_unwritable_directory_fails_scrape_and_loses_no_events(server_directory, open_gateway):
    gateway = open_gateway()
    shutil.rmtree(server_directory)
    await send_usage(gateway, 1, 1)
    assert (await gateway.request("/gateway/metrics", method="GET", principal="erin")).status == 503
    server_directory.mkdir()
    assert (await scrape_metrics(gateway))[REQUESTS] == 1


@pytest.mark.parametrize(
    "command", [build_uvicorn_command(4), build_gunicorn_command(4, "--preload")], ids=["uvicorn", "gunicorn"]
)
async def test_any_worker_exports_server_totals_even_after_worker_is_killed(command, tmp_path):
    with ServerProcess(command, SERVER_CONFIG, tmp_path, workers=4) as server:
        request_count, worker_pids = 0, set()
        while len(worker_pids) < 4 and request_count < 5000:
            statuses, pids = await send_concurrent_requests([server], 200)
            assert statuses == {200: 200}
            request_count, worker_pids = request_count + 200, worker_pids | pids
        assert len(worker_pids) == 4

        # With no keep-alive, each scrape can reach a different worker.
        limits = httpx.Limits(max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=server.url, trust_env=False, timeout=30, limits=limits
        ) as client:

            async def scrape_request_counts():
                responses = await asyncio.gather(*(client.get("/gateway/metrics") for _ in range(20)))
                return {parse_samples(response.text)[REQUESTS] for response in responses}

            async def is_total_complete():
                return request_count in await scrape_request_counts()

            await wait_until(is_total_complete, timeout=30)
            assert await scrape_request_counts() == {request_count}

            os.kill(worker_pids.pop(), signal.SIGKILL)
            await wait_until(lambda: server.log.read_text().count("startup complete") == 5, timeout=60)
            assert await scrape_request_counts() == {request_count}

            assert (await send_concurrent_requests([server], 200))[0] == {200: 200}
            request_count += 200
            await wait_until(is_total_complete, timeout=30)
            assert await scrape_request_counts() == {request_count}
