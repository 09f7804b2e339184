"""The effect of the ledger's size on requests, startup, refreshes and purchases.

    python -m benchmarks.reserved

Every reservation is active, on the principal's endpoint, in SQLite. A request's time is the median of 61
rounds of 500, minus the bare app's, and excludes writing metrics. The other times are medians of 15 samples,
or of five for startup.
"""

import asyncio
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from benchmarks.cli import create_parser
from benchmarks.timing import make_app, make_workload, measure_microseconds
from gateway_client.wire.reservations import NewReservation
from gateway_middleware import GatewayMiddleware, Principal
from gateway_middleware.db.ledger import Ledger
from gateway_middleware.db.ledger_state import ReservedEndpoint
from gateway_middleware.management.operation import OperationContext
from gateway_middleware.management.reservations import create_reservation
from gateway_middleware.reservations.terms import Reservation, compute_term_end

API_KEY = "sk-benchmark"
TOKENS_PER_UNIT = 10**7
RESERVATION_COUNTS = (1, 10_000)
ENDPOINT = ReservedEndpoint(id="1", name="research-llama", model="llama-4", workspace="research")


def make_config(directory, endpoint="reserved:llama-4"):
    """Return a config of one principal in one workspace, with capacity that is never exhausted."""
    return {
        "admins": ["alice"],
        "keys": {"alice": {"key": API_KEY}},
        "workspaces": {"research": {"members": ["alice"]}},
        "models": {
            "llama-4": {"tokens_per_unit": TOKENS_PER_UNIT, "unit_price": {1: 60}, "max_units": 10**9}
        },
        "endpoints": {"fixed": {"tpm": 50 * TOKENS_PER_UNIT}},
        "services": {"chat": {"route": [endpoint]}},
        "storage": {"ledger": f"sqlite:///{directory}/ledger.db"},
    }


def make_reservation(endpoint, index, now):
    """Return a one-month reservation that started `index` minutes before `now`."""
    starts_at = now - timedelta(minutes=index)
    return Reservation(
        id=str(index),
        revision=1,
        endpoint=endpoint.name,
        model=endpoint.model,
        workspace=endpoint.workspace,
        units=50,
        unit_price=Decimal(60),
        term_months=1,
        starts_at=starts_at,
        expires_at=compute_term_end(starts_at, 1),
    )


def populate_ledger(directory, reservation_count):
    """Write the worst case: every reservation is active on `ENDPOINT`, with a distinct start and expiry."""
    now = datetime.now(UTC)
    with Ledger(make_config(directory)["storage"]["ledger"]).begin_write() as writer:
        writer.add_endpoint(ENDPOINT)
        for index in range(reservation_count):
            writer.add_reservation(ENDPOINT, make_reservation(ENDPOINT, index, now))
        writer.add_audit_entry(now, "benchmark", "populate", "", "", None, None)


async def measure_milliseconds(function, sample_count=15):
    """Return the median duration of `function`, which may be sync or async."""
    samples = []
    for _ in range(sample_count):
        start = time.perf_counter()
        if asyncio.iscoroutine(result := function()):
            await result
        samples.append((time.perf_counter() - start) * 1000)
    return statistics.median(samples)


async def measure_ledger_operations(directory, gateway):
    """Return the milliseconds of a startup, of a refresh with no changes, and of a purchase."""
    context = OperationContext(gateway, Principal("alice"))
    return [
        await measure_milliseconds(
            lambda: GatewayMiddleware(None, make_config(directory)).gateway.close(), 5
        ),
        await measure_milliseconds(gateway.ledger.refresh),
        await measure_milliseconds(
            lambda: create_reservation(context, ENDPOINT.name, NewReservation(units=50, term_months=1))
        ),
    ]


async def main():
    with tempfile.TemporaryDirectory() as root:
        middlewares = {}
        for count in RESERVATION_COUNTS:
            populate_ledger(f"{root}/{count}", count)
            middlewares[count] = GatewayMiddleware(make_app(), make_config(f"{root}/{count}"))
        fixed_middleware = GatewayMiddleware(make_app(), make_config(f"{root}/1", "fixed"))
        apps = {"bare": make_app(), "fixed": fixed_middleware, **middlewares}
        timings = await measure_microseconds(
            {key: make_workload(app, [API_KEY]) for key, app in apps.items()}
        )
        await fixed_middleware.gateway.close()

        print(f"An endpoint with a fixed tpm adds {timings['fixed'] - timings['bare']:.1f} µs per request.\n")
        print("| reservations | added per request, µs | startup, ms | idle refresh, ms | purchase, ms |")
        print("|---|---|---|---|---|")
        for count, middleware in middlewares.items():
            durations = await measure_ledger_operations(f"{root}/{count}", middleware.gateway)
            values = [timings[count] - timings["bare"], *durations]
            print(f"| {count:,} | {' | '.join(f'{value:.1f}' for value in values)} |")
            await middleware.gateway.close()


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    asyncio.run(main())
