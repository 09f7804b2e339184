"""Size a workload, reserve for it, stack a second reservation, and advance a clock past each expiry.

Run it with `python examples/reserved_capacity.py`. It needs no API key or network. The model is simulated,
and its sizes and prices are fictional.
"""

import asyncio
import secrets
import tempfile
from datetime import UTC, datetime

import offline
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from gateway_client import AsyncGatewayClient, EndpointInUseError
from gateway_middleware import GatewayMiddleware

API_KEY = secrets.token_urlsafe()
REQUESTS_PER_MINUTE = 80

CONFIG = {
    "admins": ["alice"],
    "keys": {"alice": {"key": API_KEY}},
    "workspaces": {"research": {"members": ["alice"]}},
    "models": {"llama-4": {"tokens_per_unit": 100, "unit_price": {1: "60.00", 3: "51.00"}}},
    # The workspace's reservations are the primary. In production, the fallback would have a provider's `url`.
    "services": {"chat": {"route": ["reserved:llama-4", "shared"]}},
    "endpoints": {"shared": {"capacity": "pay_per_token"}},
}


class ManualClock:
    """The gateway's clock, which changes only when `now` is assigned."""

    def __init__(self) -> None:
        self.now = datetime(2027, 1, 15, tzinfo=UTC)

    def __call__(self) -> float:
        return self.now.timestamp()


async def complete_chat(request: Request) -> JSONResponse:
    message = {"role": "assistant", "content": "A simulated answer."}
    usage = {"prompt_tokens": 200, "completion_tokens": 50}
    return JSONResponse({"choices": [{"message": message}], "usage": usage})


async def simulate_minute(client: AsyncGatewayClient, clock: ManualClock) -> None:
    coverage = (await client.endpoints.get("research-llama")).coverage
    responses = [
        await client.chat("llama-4", "word" * 200, max_tokens=50) for _ in range(REQUESTS_PER_MINUTE)
    ]
    overflow_reasons = [response.overflow for response in responses if response.overflow]
    reserved_count = len(responses) - len(overflow_reasons)
    print(
        f"{clock.now:%Y-%m-%d}: coverage {coverage}, {reserved_count} requests reserved,",
        f"{len(overflow_reasons)} overflowed ({', '.join(sorted(set(overflow_reasons)))})",
    )


async def run_lifecycle(client: AsyncGatewayClient, clock: ManualClock) -> None:
    estimate = await client.models.estimate(
        "llama-4", requests_per_minute=20, input_tokens=200, output_tokens=50
    )
    print(f"20 requests per minute require {estimate.units} units.")
    for quote in estimate.quotes:
        print(f"  A {quote.term_months}-month term costs {quote.total_price}.")

    endpoint = await client.endpoints.create(
        "research-llama", model="llama-4", workspace="research", units=estimate.units, term_months=3
    )
    base_reservation = endpoint.reservations[0]
    peak_reservation = await client.reservations.create("research-llama", units=100, term_months=1)
    for reservation in (base_reservation, peak_reservation):
        units, expires_at = reservation.units, reservation.expires_at
        print(f"Reserved {units} units until {expires_at:%Y-%m-%d} for {reservation.total_price}.")

    try:
        await client.endpoints.delete("research-llama")
    except EndpointInUseError as error:
        print(f"Cannot delete yet: {error}")

    for timestamp in (clock.now, peak_reservation.expires_at, base_reservation.expires_at):
        clock.now = timestamp
        await simulate_minute(client, clock)
    await client.endpoints.delete("research-llama")
    reservation = await client.reservations.get(base_reservation.id)
    print(f"Deleted. The reservations stay in the ledger as {reservation.status}.")


async def main() -> None:
    clock = ManualClock()
    with tempfile.TemporaryDirectory() as directory:
        app = Starlette(routes=[Route("/v1/chat/completions", complete_chat, methods=["POST"])])
        app.add_middleware(GatewayMiddleware, config={**CONFIG, "storage": {"dir": directory}}, clock=clock)
        with offline.run_server(app) as url:
            async with AsyncGatewayClient(url, API_KEY) as client:
                await run_lifecycle(client, clock)


if __name__ == "__main__":
    asyncio.run(main())
