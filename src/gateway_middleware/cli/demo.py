"""`gateway demo`: a gateway, a simulated model and simulated clients, all on loopback."""

import asyncio
import json
import math
import os
import random
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import aiohttp
import click
import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from gateway_client import AsyncGatewayClient, GatewayClient, RateLimitError, Reservation, RetryPolicy
from gateway_middleware.asgi.middleware import GatewayMiddleware
from gateway_middleware.cli.errors import CommandError
from gateway_middleware.cli.output import Row, print_line, print_table
from gateway_middleware.formatting import format_money, pluralize

type _Config = dict[str, Any]
type _Keys = dict[str, str]

_MODEL = "llama-4"
_ENDPOINT = "research-llama"
_UNIT_PRICES = {1: "60.00", 3: "51.00"}
_INPUT_TOKENS, _OUTPUT_TOKENS = 200, 50
_SECONDS_PER_INPUT_TOKEN, _SECONDS_PER_OUTPUT_TOKEN = 0.00005, 0.0004
_HOUR_SECONDS, _DAY_SECONDS = 3600, 86_400


@click.command()
@click.option("--serve", is_flag=True, help="Keep running with live traffic, to view in the console.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free port.")
def demo_command(serve: bool, port: int) -> None:
    """Demonstrate limits, reserved capacity and backoff. It needs no API key and no network."""
    os.environ["no_proxy"] = "127.0.0.1"  # a proxy from the environment could not reach these servers
    if serve:
        _run_live_demo(port)
    else:
        _run_scripted_demo(port)


# Servers


class _OffsetClock:
    """The system time plus an adjustable `offset` in seconds."""

    offset = 0.0

    def __call__(self) -> float:
        return time.time() + self.offset


async def _complete_chat(request: Request) -> Response:
    """Simulate a model that counts four characters as a token, and always generates `max_tokens`."""
    body = await request.json()
    input_tokens = len(body["messages"][-1]["content"]) // 4
    output_tokens = body.get("max_tokens", _OUTPUT_TOKENS)
    message = {"role": "assistant", "content": "A simulated answer."}
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    completion = {"model": body["model"], "usage": usage}

    async def iter_events() -> AsyncIterator[str]:
        yield f"data: {json.dumps({'choices': [{'index': 0, 'delta': message}]})}\n\n"
        await asyncio.sleep(output_tokens * _SECONDS_PER_OUTPUT_TOKEN)
        yield f"data: {json.dumps({**completion, 'choices': []})}\n\ndata: [DONE]\n\n"

    await asyncio.sleep(input_tokens * _SECONDS_PER_INPUT_TOKEN)
    if body.get("stream"):
        return StreamingResponse(iter_events(), media_type="text/event-stream")
    await asyncio.sleep(output_tokens * _SECONDS_PER_OUTPUT_TOKEN)
    return JSONResponse({**completion, "choices": [{"index": 0, "message": message}]})


@contextmanager
def _run_server(app: ASGIApp, port: int = 0) -> Iterator[str]:
    """Run `app` under uvicorn in a thread, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2))
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise CommandError(f"Cannot listen on port {port} ({cause}). Choose another --port.") from None
    with listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise CommandError("A demo server failed to start. Its log is above.")
                time.sleep(0.01)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def _run_gateway(
    build_config: Callable[[_Keys, str], _Config], keys: _Keys, clock: _OffsetClock, port: int
) -> Iterator[tuple[str, str]]:
    """Run a gateway with temporary storage and a fallback, and yield the URLs of both."""
    app = Starlette(routes=[Route("/v1/chat/completions", _complete_chat, methods=["POST"])])
    with tempfile.TemporaryDirectory(prefix="gateway-demo-") as directory, _run_server(app) as fallback_url:
        config = {"admins": ["admin"], "storage": {"dir": directory}, **build_config(keys, fallback_url)}
        with _run_server(GatewayMiddleware(app, config, clock=clock), port) as url:
            yield url, fallback_url


# The scripted demo. Every figure that it prints comes from a response.

_PRINCIPALS = ("alice", "bob", "carol", "nightly-etl")
_RETRY_POLICY = RetryPolicy(deadline=5)
"""Long enough to outlast a per-second limit, and too short for a per-minute limit."""


def _build_scripted_config(keys: _Keys, fallback_url: str) -> _Config:
    limits = {
        "service": {"qpm": 600},
        "default_user": {"qpm": 200},
        "users": {"bob": {"requests": "5/second"}, "carol": {"tpm": 1_100}},
    }
    return {
        "keys": {name: {"key": key} for name, key in keys.items()},
        "workspaces": {"research": {"members": _PRINCIPALS}},
        "models": {_MODEL: {"tokens_per_unit": 250, "unit_price": _UNIT_PRICES}},
        "services": {"chat": {"route": [f"reserved:{_MODEL}", "shared"], "limits": limits}},
        "endpoints": {"shared": {"url": f"{fallback_url}/v1"}},
    }


def _run_scripted_demo(port: int) -> None:
    keys = {name: secrets.token_urlsafe() for name in ("admin", *_PRINCIPALS)}
    clock = _OffsetClock()
    with (
        _run_gateway(_build_scripted_config, keys, clock, port) as (url, fallback_url),
        GatewayClient(url, keys["admin"]) as admin,
    ):
        print_line(
            f"The model is simulated: {_INPUT_TOKENS} input and {_OUTPUT_TOKENS} output tokens per request."
        )
        print_line("The prices are fictional. The gateway, its ledger and the client are real.")
        print_line(f"Limited app: {url}   Fallback: {fallback_url}")

        _print_heading("1. The research team sizes its workload and reserves capacity")
        estimate = admin.models.estimate(
            _MODEL, requests_per_minute=50, input_tokens=_INPUT_TOKENS, output_tokens=_OUTPUT_TOKENS
        )
        units = estimate.units
        print_line(f"50 requests per minute are {estimate.tokens_per_minute:,} tokens, or {units} units.")
        endpoint = admin.endpoints.create(
            _ENDPOINT, model=_MODEL, workspace="research", units=units, term_months=3
        )
        _print_purchase(admin, endpoint.reservations[0])

        _print_heading("2. Four principals each send a burst through the client")
        print_line("bob may send 5 requests per second, so his client waits and retries.")
        print_line("carol may use 1,100 tokens per minute, and her retry deadline is 5 s.")
        print_line("nightly-etl is within its limits, but exceeds the reservation.")
        _run_bursts(url, keys, {"alice": 8, "bob": 20, "carol": 6, "nightly-etl": 40})

        _print_heading("3. A second reservation adds capacity immediately")
        _print_purchase(admin, admin.reservations.create(_ENDPOINT, units=100, term_months=1))
        _run_bursts(url, keys, {"nightly-etl": 40})

        _print_heading("4. The clock advances past both terms, and the fallback serves all traffic")
        clock.offset = endpoint.reservations[0].expires_at.timestamp() + 1 - time.time()
        print_line(f"Coverage is {admin.endpoints.get(_ENDPOINT).coverage} units.")
        _run_bursts(url, keys, {"alice": 8})


def _print_heading(text: str) -> None:
    print_line()
    print_line(text, style="bold cyan")


def _print_purchase(admin: GatewayClient, reservation: Reservation) -> None:
    term, price = pluralize(reservation.term_months, "month"), format_money(reservation.total_price)
    coverage = admin.endpoints.get(_ENDPOINT).coverage
    print_line(f"Bought {reservation.units} units for {term}, at {price}. Coverage is {coverage} units.")


def _run_bursts(url: str, keys: _Keys, request_counts: dict[str, int]) -> None:
    rows, last_errors = [], {}
    for principal, request_count in request_counts.items():
        row, errors = asyncio.run(_send_burst(url, keys[principal], request_count))
        rows.append({"principal": principal, **row})
        if errors:
            last_errors[principal] = errors[-1]
    print_line()
    print_table(rows)
    for principal, error in last_errors.items():
        print_line()
        print_line(f"{principal} got a RateLimitError, since limits never overflow:")
        print_line(f"  {error}", style="yellow")


class _DenialCountingTransport(httpx.AsyncHTTPTransport):
    """Counts 429 responses, because the client hides those that it retries."""

    denial_count = 0

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        response = await super().handle_async_request(request)
        self.denial_count += response.status_code == 429
        return response


async def _send_burst(url: str, key: str, request_count: int) -> tuple[Row, list[RateLimitError]]:
    """Send `request_count` concurrent requests, and return a row of their outcomes, and their errors."""
    transport, overflow_reasons = _DenialCountingTransport(), Counter[str]()
    errors: list[RateLimitError] = []

    async def send_request() -> None:
        try:
            response = await client.chat(_MODEL, "word" * _INPUT_TOKENS, max_tokens=_OUTPUT_TOKENS)
            if response.overflow:
                overflow_reasons[response.overflow] += 1
        except RateLimitError as error:
            errors.append(error)

    async with AsyncGatewayClient(url, key, retry=_RETRY_POLICY, transport=transport) as client:
        started_at = time.monotonic()
        await asyncio.gather(*(send_request() for _ in range(request_count)))
        row = {
            "requests": request_count,
            "reserved": request_count - overflow_reasons.total() - len(errors),
            "overflowed": [f"{count} ({reason})" for reason, count in overflow_reasons.items()] or 0,
            "429s retried": transport.denial_count - len(errors),
            "failed": len(errors),
            "duration": f"{time.monotonic() - started_at:.1f} s",
        }
    return row, errors


# The live demo

_TICK_SECONDS = 0.02
_FAST_FORWARD_SECONDS = 4
"""How far the clock advances in each tick until it reaches the present."""
_MAX_IN_FLIGHT = 25
"""Fast-forwarding pauses at this many requests, or a slow machine would serve them all in one late minute."""


class _TrafficProfile(NamedTuple):
    groups: tuple[str, ...]
    requests_per_minute: float
    input_tokens: int
    amplitude: float = 0.3
    """Of the request rate's oscillation, as a fraction of the mean."""


_PROFILES = {
    "alice": _TrafficProfile(("research",), 12, 1500),
    "bob": _TrafficProfile(("research",), 9, 2500),
    "checkout": _TrafficProfile(("research", "prod"), 14, 900),
    "nightly-etl": _TrafficProfile(("research",), 16, 3000, amplitude=1),
    "carol": _TrafficProfile(("support",), 10, 1200),
}


def _build_live_config(keys: _Keys, fallback_url: str) -> _Config:
    groups = {name: profile.groups for name, profile in _PROFILES.items()}
    model = {"tokens_per_unit": 600, "output_weight": 4, "unit_price": _UNIT_PRICES, "max_units": 2000}
    shared = {"url": f"{fallback_url}/v1", "price": {"input": "3.00", "output": "15.00"}, "budget": "200/day"}
    workspaces = {name: {"members": [f"group:{name}"]} for name in ("research", "support", "sales")}
    return {
        "keys": {name: {"key": key, "groups": groups.get(name, ())} for name, key in keys.items()},
        "workspaces": {**workspaces, "support": {**workspaces["support"], "budget": "25/day"}},
        "models": {_MODEL: model},
        "endpoints": {"shared-east": shared, "shared-west": shared},
    }


def _run_live_demo(port: int) -> None:
    """Run until SIGINT or SIGTERM, and then delete all state."""
    # A shell starts a background job with SIGINT ignored, and the SIGTERM handler relies on SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    keys = {name: secrets.token_urlsafe(12) for name in ("admin", *_PROFILES)}
    clock = _OffsetClock()
    with suppress(KeyboardInterrupt), _run_gateway(_build_live_config, keys, clock, port) as (url, _):
        with GatewayClient(url, keys["admin"]) as admin:
            _seed_ledger(admin, clock)
        print_line(
            "The model and its clients are simulated, and the prices are fictional. The gateway is real."
        )
        print_line("It fast-forwards through the last hour to fill the charts, and then runs in real time.")
        print_line()
        print_line(f"Console:        {url}/gateway/", style="bold cyan")
        print_line(f"Admin key:      {keys['admin']}")
        print_line(f"Read-only key:  {keys['alice']}")
        print_line()
        print_line("Press Ctrl+C to stop. Nothing is saved.")
        asyncio.run(_generate_traffic(url, keys, clock))


def _seed_ledger(admin: GatewayClient, clock: _OffsetClock) -> None:
    """Create everything through the API, so that the console can edit it. One reservation expires soon."""
    clock.offset = -24 * _DAY_SECONDS
    split = {"shared-east": 80.0, "shared-west": 20.0}
    admin.services.create("chat", route=[f"reserved:{_MODEL}", split], critical=["group:prod"], max_wait=5)
    admin.limits.set("chat", qpm=600)
    admin.limits.set("chat", default_user=True, qpm=60, tpm=150_000)
    admin.limits.set("chat", user="bob", tpm=32_000)
    admin.limits.set("chat", user="alice", qpm=14, shadow=True)
    admin.endpoints.create(_ENDPOINT, model=_MODEL, workspace="research", units=100, term_months=1)
    clock.offset = -10 * _DAY_SECONDS
    admin.reservations.create(_ENDPOINT, units=150, term_months=3)
    admin.endpoints.create("support-llama", model=_MODEL, workspace="support", units=50, term_months=3)
    clock.offset = -_HOUR_SECONDS


async def _generate_traffic(url: str, keys: _Keys, clock: _OffsetClock) -> None:
    async def send_request(name: str, profile: _TrafficProfile) -> None:
        input_tokens = round(profile.input_tokens * random.lognormvariate(0, 0.4))
        body = {
            "model": _MODEL,
            "messages": [{"role": "user", "content": "word" * input_tokens}],
            "max_tokens": round(200 * random.lognormvariate(0, 0.5)),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"authorization": f"Bearer {keys[name]}"}
        if clock.offset:
            headers["x-gateway-max-wait"] = "0"  # fast-forwarding would count as queue time
        # A console user may break the route, and those errors belong in the charts, not on the terminal.
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.post(f"{url}/v1/chat/completions", json=body, headers=headers) as response:
                await response.read()

    due_at = dict.fromkeys(_PROFILES, clock())
    in_flight: set[asyncio.Task[None]] = set()
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as task_group:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            in_flight = {task for task in in_flight if not task.done()}
            if len(in_flight) < _MAX_IN_FLIGHT:
                clock.offset = min(clock.offset + _FAST_FORWARD_SECONDS, 0)
            for phase, (name, profile) in enumerate(_PROFILES.items()):
                # Skip the requests that were due while the machine was suspended.
                due_at[name] = max(due_at[name], clock() - 2 * _FAST_FORWARD_SECONDS)
                while due_at[name] <= clock():
                    in_flight.add(task_group.create_task(send_request(name, profile)))
                    rate_factor = 1.05 + profile.amplitude * math.sin(due_at[name] / 240 + phase)
                    mean_interval = 60 / (profile.requests_per_minute * rate_factor)
                    due_at[name] += random.uniform(0.5, 1.5) * mean_interval
