"""The client's overhead relative to plain httpx: import time, and a request that needs no retry.

    python -m benchmarks.client_overhead

Times are the client's CPU time. The first cases use a mock transport, so that I/O does not hide the
difference. The last use the default transport and a loopback server in another process.
The targets are 2 times for the import and 1.15 times for a request.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import httpx

from benchmarks.cli import create_parser
from benchmarks.client_burst import Case, run_gateway_process
from gateway_client import AsyncGatewayClient, AsyncRetryTransport, GatewayClient, RetryTransport

URL, PATH = "http://127.0.0.1:8000", "/v1/chat/completions"
ROUNDS, REQUESTS_PER_ROUND, IMPORT_ROUNDS = 60, 200, 21
LOOPBACK_ROUNDS, TASK_COUNT = 15, 60
MAX_IMPORT_RATIO, MAX_REQUEST_RATIO = 2.0, 1.15
MESSAGES = [{"role": "user", "content": "Say hello. " * 50}]
RESPONSE_BODY = json.dumps(
    {
        "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello. " * 50}}],
        "usage": {"prompt_tokens": 150, "completion_tokens": 100},
    }
).encode()
MOCK_TRANSPORT = httpx.MockTransport(
    lambda request: httpx.Response(200, stream=httpx.ByteStream(RESPONSE_BODY))
)

Timer = Callable[[], float]


def make_import_timer(statement: str) -> Timer:
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", program]))


def make_sync_timer(send_request: Callable[[], object]) -> Timer:
    def measure_seconds() -> float:
        start = time.process_time()
        for _ in range(REQUESTS_PER_ROUND):
            send_request()
        return (time.process_time() - start) / REQUESTS_PER_ROUND

    return measure_seconds


def make_async_timer(send_request: Callable) -> Timer:
    async def measure_seconds() -> float:
        start = time.process_time()
        for _ in range(REQUESTS_PER_ROUND):
            await send_request()
        return (time.process_time() - start) / REQUESTS_PER_ROUND

    return lambda: asyncio.run(measure_seconds())


def make_httpx_timer(transport: httpx.BaseTransport) -> Timer:
    client = httpx.Client(base_url=URL, headers={"authorization": "Bearer key"}, transport=transport)
    return make_sync_timer(lambda: client.post(PATH, json={"model": "m", "messages": MESSAGES}).json())


def make_async_httpx_timer(transport: httpx.AsyncBaseTransport) -> Timer:
    client = httpx.AsyncClient(base_url=URL, headers={"authorization": "Bearer key"}, transport=transport)

    async def send_request() -> object:
        return (await client.post(PATH, json={"model": "m", "messages": MESSAGES})).json()

    return make_async_timer(send_request)


def compare_on_loopback(url: str) -> list[bool]:
    body = {"model": "m", "messages": MESSAGES}

    def make_concurrent_timer(open_client: Callable, send_request: Callable) -> Timer:
        async def measure_seconds() -> float:
            async with open_client() as client:

                async def run_task() -> None:
                    for _ in range(5):
                        await send_request(client)

                start = time.process_time()
                await asyncio.gather(*(run_task() for _ in range(TASK_COUNT)))
                return (time.process_time() - start) / (5 * TASK_COUNT)

        return lambda: asyncio.run(measure_seconds())

    with GatewayClient(url) as client, httpx.Client(base_url=url) as baseline:
        cases = {
            "chat, on loopback": (
                make_sync_timer(lambda: client.chat("m", MESSAGES)),
                make_sync_timer(lambda: baseline.post(PATH, json=body).json()),
            ),
            f"the same from {TASK_COUNT} tasks": (
                make_concurrent_timer(
                    lambda: AsyncGatewayClient(url), lambda client: client.chat("m", MESSAGES)
                ),
                make_concurrent_timer(
                    lambda: httpx.AsyncClient(base_url=url), lambda http: http.post(PATH, json=body)
                ),
            ),
        }
        return [
            compare_timers(name, *timers, LOOPBACK_ROUNDS, MAX_REQUEST_RATIO)
            for name, timers in cases.items()
        ]


def compare_timers(
    name: str, measure_client: Timer, measure_baseline: Timer, rounds: int, target: float
) -> bool:
    """Print the medians of interleaved runs, and return whether their ratio meets `target`."""
    pairs = [(measure_client(), measure_baseline()) for _ in range(rounds)]
    ratio = statistics.median(client_time / baseline_time for client_time, baseline_time in pairs)
    client_time, baseline_time = (statistics.median(samples) * 1e6 for samples in zip(*pairs, strict=True))
    print(f"{name:26}{client_time:10,.0f} µs{baseline_time:10,.0f} µs{ratio:8.2f}{target:8.2f}")
    return ratio <= target


def main() -> None:
    sync_client = GatewayClient(URL, "key", transport=MOCK_TRANSPORT)
    async_client = AsyncGatewayClient(URL, "key", transport=MOCK_TRANSPORT)
    baseline, async_baseline = make_httpx_timer(MOCK_TRANSPORT), make_async_httpx_timer(MOCK_TRANSPORT)
    cases = {
        "GatewayClient.chat": (make_sync_timer(lambda: sync_client.chat("m", MESSAGES)), baseline),
        "AsyncGatewayClient.chat": (
            make_async_timer(lambda: async_client.chat("m", MESSAGES)),
            async_baseline,
        ),
        "RetryTransport": (make_httpx_timer(RetryTransport(MOCK_TRANSPORT)), baseline),
        "AsyncRetryTransport": (make_async_httpx_timer(AsyncRetryTransport(MOCK_TRANSPORT)), async_baseline),
    }
    print(f"{'':26}{'client':>13}{'httpx':>13}{'ratio':>8}{'target':>8}")
    import_timers = (
        make_import_timer("from gateway_client import GatewayClient"),
        make_import_timer("import httpx"),
    )
    targets_met = [compare_timers("import", *import_timers, IMPORT_ROUNDS, MAX_IMPORT_RATIO)]
    targets_met += [
        compare_timers(name, *timers, ROUNDS, MAX_REQUEST_RATIO) for name, timers in cases.items()
    ]
    with run_gateway_process(Case("no limit", {})) as url:
        targets_met += compare_on_loopback(url)
    if not all(targets_met):
        raise SystemExit("A target was missed.")


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    main()
