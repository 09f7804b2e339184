"""An agent that monitors a reserved endpoint's overflow, calls the estimator, and proposes a reservation.

Run it with `python examples/capacity_agent.py`. A reservation cannot be cancelled, so the agent only
proposes. Add `--accept` to buy the proposal and see the overflow stop. The ledger is temporary, its sizes
and prices are fictional, and no capacity is ever bought from the provider.
"""

import argparse
import secrets
import tempfile
from datetime import UTC, datetime, timedelta

import offline

from gateway_client import GatewayClient
from gateway_middleware import create_app

API_KEY = secrets.token_urlsafe()
MODEL, ENDPOINT = "llama-4", "team-llama"
MAX_OVERFLOW_RATIO = 0.05
MARGIN = 1.2  # multiplies the load of the peak minute
PROMPT = "Summarise in one line: " + "The delivery was late and the box was damaged. " * 8

CONFIG = {
    "admins": ["planner"],
    "keys": {"planner": {"key": API_KEY}},
    "models": {MODEL: {**offline.ENDPOINT, "tokens_per_unit": 50, "unit_price": {1: "60.00", 3: "51.00"}}},
    "services": {"chat": {"route": [f"reserved:{MODEL}", "shared"]}},
    "endpoints": {"shared": offline.ENDPOINT},
}


def propose_reservation(client: GatewayClient, since: datetime) -> dict | None:
    """Return the reservation that the traffic after `since` needs, or None. Run this on a schedule."""
    minutes = client.metrics.load(ENDPOINT, start=since, step="minute").items
    request_count = sum(minute.requests for minute in minutes)
    overflow_count = client.metrics.endpoint(ENDPOINT, start=since, step="minute").total.overflow
    print(f"Since {since:%H:%M}, {overflow_count} of {request_count} requests overflowed.")
    if overflow_count <= MAX_OVERFLOW_RATIO * request_count:
        return None

    # Load is the total demand on the endpoint, so it includes the requests that overflowed.
    peak = max(minutes, key=lambda minute: minute.input_tokens + minute.output_tokens)
    estimate = client.models.estimate(
        MODEL,
        requests_per_minute=peak.requests * MARGIN,
        input_tokens=peak.input_tokens / peak.requests,
        output_tokens=peak.output_tokens / peak.requests,
        cache_hit_rate=peak.cached_tokens / max(peak.input_tokens, 1),
    )
    coverage = client.endpoints.get(ENDPOINT).coverage
    print(f"  With the margin: {estimate.tokens_per_minute:,} tokens per minute, or {estimate.units} units.")
    units = estimate.units - coverage
    if units <= 0:
        return None
    print(f"  Proposal: add {units} units to the {coverage} on {ENDPOINT}, for the shortest term.")
    for quote in estimate.quotes:
        print(f"    A {quote.term_months}-month term costs {units * quote.unit_price * quote.term_months:,}.")
    shortest_quote = min(estimate.quotes, key=lambda quote: quote.term_months)
    # With `unit_price`, the purchase is rejected if the price changes before the proposal is approved.
    return {
        "units": units,
        "term_months": shortest_quote.term_months,
        "unit_price": shortest_quote.unit_price,
    }


class TrafficSimulator:
    """Simulated requests, and the gateway's clock, which advances by a minute after each batch."""

    def __init__(self) -> None:
        self.now = datetime.now(UTC).replace(second=0, microsecond=0)

    def get_timestamp(self) -> float:
        return self.now.timestamp()

    def send_requests(self, client: GatewayClient, request_count: int) -> datetime:
        """Send `request_count` requests within one minute, and return the start of that minute."""
        start = self.now
        for _ in range(request_count):
            client.chat(MODEL, PROMPT, max_completion_tokens=50)
        self.now += timedelta(minutes=1)
        return start


def main(client: GatewayClient, traffic: TrafficSimulator, accept: bool) -> None:
    client.endpoints.create(ENDPOINT, model=MODEL, units=50, term_months=3)
    for request_count in (5, 10, 45):
        proposal = propose_reservation(client, since=traffic.send_requests(client, request_count))
    if proposal and accept:
        reservation = client.reservations.create(ENDPOINT, **proposal)
        print(f"Bought {reservation.units} units for {reservation.total_price:,}.")
        propose_reservation(client, since=traffic.send_requests(client, request_count))
    elif proposal:
        print("Nothing was bought. Run again with --accept to try the proposal.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accept", action="store_true", help="buy what the agent proposes")
    accept, traffic = parser.parse_args().accept, TrafficSimulator()
    with offline.use_provider(), tempfile.TemporaryDirectory() as directory:
        app = create_app(
            {**CONFIG, "storage": {"dir": directory}}, clock=traffic.get_timestamp, access_log=False
        )
        with offline.run_server(app) as url, GatewayClient(url, API_KEY) as client:
            main(client, traffic, accept)
