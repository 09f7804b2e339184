"""The overflow that queueing avoids and the delay that it adds, and the effect of fair queueing and headroom.

    python -m benchmarks.capacity TRACE...

Traces are read, and their requests generated, as in `benchmarks.replay`. The requests go through the real
middleware in virtual time, to a reserved endpoint with a fallback. Its TPM is a multiple of the trace's mean.
Overflow is the fraction of tokens that the fallback serves. Delay is the time from a request's arrival until
it reaches an endpoint, over all requests, including those that overflow after queueing.
"""

import asyncio
import random
import selectors
from pathlib import Path
from statistics import fmean, quantiles
from typing import NamedTuple

from benchmarks.cli import create_parser
from benchmarks.replay import (
    CHAT_SCOPE,
    START_TIME,
    TraceRow,
    compute_mean_tpm,
    generate_request_body,
    read_rows,
    send_usage_response,
    sum_tokens,
)
from gateway_middleware import GatewayMiddleware, Principal


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop that advances its clock to the next timer instead of sleeping."""

    def __init__(self):
        self.elapsed = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self._advance_clock
        super().__init__(selector)

    def time(self):
        return self.elapsed

    def _advance_clock(self, timeout):
        self.elapsed += timeout
        return []


class RequestResult(NamedTuple):
    at: float
    """The arrival time, in seconds from the start of the replay."""
    principal: str
    tokens: int
    overflowed: bool
    delay: float


async def _send_requests(requests, capacity, service_config):
    loop, rng, results = asyncio.get_running_loop(), random.Random(0), []

    async def identify_principal(connection):
        return Principal(connection.scope["principal"])

    async def model_app(scope, receive, send):
        row = scope["row"]
        scope["delays"].append(max(START_TIME + loop.time() - row.at, 0))
        await asyncio.sleep(row.ends_at - row.at)
        await send_usage_response(send, row)

    async def send_request(row, principal):
        receive_queue, delays = asyncio.Queue(), []
        receive_queue.put_nowait({"type": "http.request", "body": generate_request_body(row, rng)})

        async def send(message):
            if message["type"] == "http.response.start":
                overflowed = dict(message["headers"])[b"x-gateway-endpoint"] == b"shared"
                results.append(
                    RequestResult(row.at - START_TIME, principal, row.tokens, overflowed, delays[0])
                )

        scope = {**CHAT_SCOPE, "row": row, "principal": principal, "delays": delays}
        await middleware(scope, receive_queue.get, send)

    config = {
        "services": {"chat": {"route": ["reserved", "shared"], **service_config}},
        "endpoints": {"reserved": {"capacity": "reserved", **capacity}, "shared": {}},
    }
    middleware = GatewayMiddleware(
        model_app, config, identify=identify_principal, clock=lambda: START_TIME + loop.time()
    )
    async with asyncio.TaskGroup() as tasks:
        for row, principal in sorted(requests):
            await asyncio.sleep(row.at - START_TIME - loop.time())
            tasks.create_task(send_request(row, principal))
    return results


def replay_requests(requests, capacity, **service_config):
    """Return the result of each `(row, principal)` on a reserved endpoint with the limits in `capacity`."""
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(_send_requests(requests, capacity, service_config))


def compute_overflow_ratio(results):
    return sum_tokens(result for result in results if result.overflowed) / sum_tokens(results)


def measure_queueing(paths, multiples):
    print(
        "| trace | TPM ÷ mean | `max_wait` | overflow | saved | requests delayed | mean delay | p99 delay |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for path in paths:
        rows = read_rows(path)
        requests = [(row, "trace") for row in rows]
        for multiple in multiples:
            capacity = {"tpm": int(multiple * compute_mean_tpm(rows))}
            runs = {
                max_wait: replay_requests(requests, capacity, max_wait=max_wait) for max_wait in (0, 5, 30)
            }
            baseline_overflow = compute_overflow_ratio(runs[0])
            for max_wait, results in runs.items():
                overflow, delays = compute_overflow_ratio(results), [result.delay for result in results]
                saving = f"{1 - overflow / baseline_overflow:.0%}" if max_wait and baseline_overflow else ""
                print(
                    f"| {path.stem} | {multiple:g} | {max_wait} | {overflow:.1%} | {saving} "
                    f"| {fmean(delay > 0.01 for delay in delays):.0%} "
                    f"| {fmean(delays):.1f} s | {quantiles(delays, n=100)[98]:.1f} s |"
                )


def measure_fairness():
    """Replay ten minutes of random arrivals at 120 QPM: a heavy user at 10 times that, a light one at 0.1."""
    rng = random.Random(0)
    requests = [
        (TraceRow(START_TIME + rng.uniform(60, 660), 100, 50), principal)
        for principal, request_count in (("heavy", 12_000), ("light", 120))
        for _ in range(request_count)
    ]
    uniform_minute = [(TraceRow(START_TIME + index / 2, 100, 50), "warm-up") for index in range(120)]
    print(
        "\n| initial state | `max_wait` | heavy user on reserved | light user on reserved "
        "| after the first minute | light user's delay | utilization |\n|---|---|---|---|---|---|---|"
    )
    for state, warm_up, max_waits in (("saturated", uniform_minute, (0, 5)), ("idle", [], (0, 5, 30, 60))):
        for max_wait in max_waits:
            results = replay_requests(warm_up + requests, {"qpm": 120}, max_wait=max_wait)
            light_results = [result for result in results if result.principal == "light"]
            heavy_results = [result for result in results if result.principal == "heavy"]
            steady_results = [result for result in light_results if result.at >= 120]
            reserved_count = sum(
                not result.overflowed and result.at + result.delay < 660
                for result in light_results + heavy_results
            )
            print(
                f"| {state} | {max_wait} | {1 - compute_overflow_ratio(heavy_results):.0%} "
                f"| {1 - compute_overflow_ratio(light_results):.0%} "
                f"| {1 - compute_overflow_ratio(steady_results):.0%} "
                f"| {fmean(result.delay for result in light_results):.1f} s | {reserved_count / 1200:.0%} |"
            )


def measure_headroom(tpm=120_000, minutes=15, seed_count=5):
    """Replay batch requests at 3 times `tpm` and critical ones at a third of it, of 400 tokens on average."""
    runs = []
    for rng in map(random.Random, range(seed_count)):
        requests = [
            (
                TraceRow(
                    START_TIME + rng.uniform(0, 60 * minutes), rng.randint(50, 550), rng.randint(10, 190)
                ),
                principal,
            )
            for principal, load_factor in (("batch", 3), ("prod", 1 / 3))
            for _ in range(round(load_factor * minutes * tpm / 400))
        ]
        runs.append(replay_requests(requests, {"tpm": tpm}, critical=["prod"]))
    print("\n| minutes | critical requests on reserved, worst run | utilization, worst run |\n|---|---|---|")
    for start, end in ((0, 1), (1, 2), (2, 3), (3, 5), (5, minutes)):
        critical_ratios, utilizations = [], []
        for run in runs:
            results = [result for result in run if start <= result.at / 60 < end]
            critical_ratios.append(
                fmean(not result.overflowed for result in results if result.principal == "prod")
            )
            reserved_tokens = sum_tokens(result for result in results if not result.overflowed)
            utilizations.append(reserved_tokens / tpm / (end - start))
        print(f"| {start} to {end} | {min(critical_ratios):.1%} | {min(utilizations):.1%} |")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument(
        "--multiples", nargs="+", type=float, default=[1, 1.25], help="the TPM, divided by the trace's mean"
    )
    arguments = parser.parse_args()
    measure_queueing(arguments.traces, arguments.multiples)
    measure_fairness()
    measure_headroom()


if __name__ == "__main__":
    main()
