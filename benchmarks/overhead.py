"""The middleware's overhead per request, compared with its peers.

    python -m benchmarks.overhead [--chart FILE.svg]

Each app is called directly with a chat request of about 250 bytes, from ten principals in round-robin order,
under limits that are never reached. A time is the median of 21 rounds of 10,000 requests, minus the bare
app's. Rounds with 100,000 principals have 5,000 requests. With metrics, a round includes writing them.
"""

import asyncio
import gc
import tempfile
import tracemalloc
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import httpx

from benchmarks.cli import create_parser, print_timing_table, render_bar_chart
from benchmarks.peers import HIGH_LIMIT, HandWrittenMiddleware, make_asgi_ratelimit_app, make_slowapi_app
from benchmarks.timing import make_app, make_workload, measure_microseconds, measure_overhead
from gateway_client import AsyncGatewayClient
from gateway_middleware import GatewayMiddleware


def make_api_keys(principal_count):
    return {f"user{index}": f"sk-{index:032x}" for index in range(principal_count)}


API_KEYS = make_api_keys(10)
LIMIT = {"qpm": HIGH_LIMIT, "tpm": HIGH_LIMIT}


def make_config(api_keys=API_KEYS, groups=(), **overrides):
    """Return a config with `api_keys`, and with QPM and TPM limits for the service and for each user."""
    return {
        "keys": {name: {"key": key, "groups": groups} for name, key in api_keys.items()},
        "services": {"chat": {"limits": {"service": LIMIT, "default_user": LIMIT}}},
        **overrides,
    }


def make_metrics_config(stack, api_keys=API_KEYS, groups=()):
    """Return a config that also enables metrics and usage history. The counters stay in memory."""
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    return make_config(
        api_keys, groups, admins=["user0"], storage={"ledger": f"sqlite:///{directory}/ledger.db"}
    )


def create_middleware(stack, config, clock=None):
    """Return the middleware around the mock model. `stack` closes it."""
    middleware = GatewayMiddleware(make_app(), config, clock=clock)
    stack.push_async_callback(middleware.gateway.close)
    return middleware


async def create_reserved_middleware(stack, clock=None):
    """Return a middleware that serves principals in two limited groups from a reservation with a fallback."""
    config = make_metrics_config(stack, groups=["red", "blue"])
    config["models"] = {"llama-4": {"tokens_per_unit": HIGH_LIMIT // 50, "unit_price": {1: 1}}}
    limits = {"service": LIMIT, "groups": {"red": LIMIT, "blue": LIMIT}}
    config["services"]["chat"] = {"limits": limits, "route": ["reserved:llama-4", "app"]}
    middleware = create_middleware(stack, config, clock)
    transport = httpx.ASGITransport(middleware)
    async with AsyncGatewayClient("http://gateway", API_KEYS["user0"], transport=transport) as client:
        await client.endpoints.create("llama", model="llama-4", units=50, term_months=1)
    return middleware


def make_flushing_workload(app, api_keys):
    """Return a workload that also aggregates and writes its metrics, which is background work otherwise."""
    send_requests = make_workload(app, api_keys)
    recorder = app.gateway.recorder if isinstance(app, GatewayMiddleware) else None

    async def send_and_flush(request_count):
        await send_requests(request_count)
        if recorder:
            recorder.flush()

    return send_and_flush


async def compare_peers(stack, chart_path):
    reference = "hand-written on `limits`, sliding window"
    apps = {
        "gateway_middleware": create_middleware(stack, make_config()),
        "… with metrics and usage history": create_middleware(stack, make_metrics_config(stack)),
        "… and two groups and a reservation": await create_reserved_middleware(stack),
        reference: HandWrittenMiddleware(make_app(), API_KEYS),
        "hand-written on `limits`, fixed window": HandWrittenMiddleware(make_app(), API_KEYS, "fixed-window"),
        "slowapi, three request limits": make_slowapi_app(),
        "asgi-ratelimit, one request limit": make_asgi_ratelimit_app(),
    }
    workloads = {label: make_flushing_workload(app, API_KEYS.values()) for label, app in apps.items()}
    timings = await measure_overhead(workloads, request_count=10_000, round_count=21)
    if chart_path:
        chart_path.write_text(render_bar_chart("Microseconds added to a request", timings, highlight_count=3))
    print_timing_table("middleware", timings, reference)


async def measure_denials(stack):
    config = make_config()
    config["services"]["chat"]["limits"]["service"] = {**LIMIT, "requests": "1/50 minutes", "qpm": None}
    exhausted = create_middleware(stack, config)
    await make_workload(exhausted, API_KEYS.values())(1)
    workloads = {
        "admitted request": make_workload(create_middleware(stack, make_config()), API_KEYS.values()),
        "denied request": make_workload(exhausted, API_KEYS.values(), expected_status=429),
    }
    timings = await measure_microseconds(workloads)
    print_timing_table("total time, including the app", timings, reference="admitted request")


async def compare_principal_counts(heading, single_workload, many_workload, principal_count):
    workloads = {"one principal": single_workload, f"{principal_count:,} principals": many_workload}
    timings = await measure_overhead(workloads, request_count=5000, round_count=21)
    print_timing_table(heading, timings, reference="one principal")


async def measure_many_principals(stack, principal_count=100_000):
    api_keys = make_api_keys(principal_count)
    many_workload = make_workload(create_middleware(stack, make_config(api_keys)), api_keys.values())
    gc.collect()
    tracemalloc.start()
    await many_workload(principal_count)
    bytes_per_principal = tracemalloc.get_traced_memory()[0] / principal_count
    tracemalloc.stop()
    single_workload = make_workload(create_middleware(stack, make_config()), [API_KEYS["user0"]])
    await compare_principal_counts("principals", single_workload, many_workload, principal_count)
    print(f"Each active principal uses {bytes_per_principal:,.0f} bytes.\n")


async def measure_many_principals_with_metrics(stack, principal_count=100_000):
    api_keys = make_api_keys(principal_count)
    middleware = create_middleware(stack, make_metrics_config(stack, api_keys))
    many_workload = make_flushing_workload(middleware, api_keys.values())
    await many_workload(principal_count)
    middleware = create_middleware(stack, make_metrics_config(stack))
    single_workload = make_flushing_workload(middleware, [API_KEYS["user0"]])
    heading = "principals, with metrics"
    await compare_principal_counts(heading, single_workload, many_workload, principal_count)


async def main(chart_path):
    for run_benchmark in (
        partial(compare_peers, chart_path=chart_path),
        measure_denials,
        measure_many_principals,
        measure_many_principals_with_metrics,
    ):
        async with AsyncExitStack() as stack:
            await run_benchmark(stack)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--chart", type=Path, help="also write the first table to this file, as an SVG chart")
    asyncio.run(main(parser.parse_args().chart))
