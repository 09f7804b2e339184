"""A burst of requests from one client against the real middleware, under uvicorn in another process.

    python -m benchmarks.client_burst [--repeats 3]

The target is for 300 requests against a limit of 50 per second: all succeed, in at most 2 attempts each on
average and 1.25 times the minimum time. The other cases are reported without a target.
"""

import asyncio
import math
import multiprocessing
import socket
import statistics
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import uvicorn
from starlette.responses import JSONResponse

from benchmarks.cli import create_parser
from gateway_client import AsyncGatewayClient, GatewayClient
from gateway_middleware import GatewayMiddleware

REQUEST_COUNT, REQUESTS_PER_SECOND = 300, 50
PROMPT_TOKENS, OUTPUT_TOKENS = 10, 90
MAX_ATTEMPTS, MAX_SLOWDOWN = 2.0, 1.25
REQUEST_LIMIT = {"requests": f"{REQUESTS_PER_SECOND}/second"}
TOKEN_LIMIT = {"tokens": f"{REQUESTS_PER_SECOND * (PROMPT_TOKENS + OUTPUT_TOKENS)}/second"}
RESPONSE_BODY = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": OUTPUT_TOKENS},
}


@dataclass(frozen=True)
class Case:
    name: str
    limit: dict[str, str]
    response_seconds: float = 0
    has_target: bool = False

    @property
    def min_duration(self) -> float:
        """The first window's requests are admitted at once, and each further window takes a second."""
        return math.ceil(REQUEST_COUNT / REQUESTS_PER_SECOND) - 1 + self.response_seconds


CASES = [
    Case("50 requests/s", REQUEST_LIMIT, has_target=True),
    Case("50 requests/s, 3 s responses", REQUEST_LIMIT, 3),
    Case("5,000 tokens/s", TOKEN_LIMIT),
    Case("5,000 tokens/s, 3 s responses", TOKEN_LIMIT, 3),
]


def serve_gateway(listener: socket.socket, case: Case) -> None:
    """Run a simulated model behind the middleware. GET /attempts counts the POSTs so far."""
    attempts = 0

    async def model(scope, receive, send):
        await asyncio.sleep(case.response_seconds)
        await JSONResponse(RESPONSE_BODY)(scope, receive, send)

    # Children of one parent share their counters if their services are equal, so each run has a unique name.
    services = {f"chat-{uuid.uuid4().hex}": {"limits": {"service": case.limit}}}
    gateway = GatewayMiddleware(model, config={"services": services})

    async def counting_app(scope, receive, send):
        nonlocal attempts
        attempts += scope["method"] == "POST"
        await (JSONResponse(attempts) if scope["path"] == "/attempts" else gateway)(scope, receive, send)

    uvicorn.Server(uvicorn.Config(counting_app, lifespan="off", log_level="warning")).run([listener])


@contextmanager
def run_gateway_process(case: Case) -> Iterator[str]:
    # asyncio turns off Nagle's algorithm only on sockets that name TCP as their protocol.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(2048)
        process = multiprocessing.get_context("spawn").Process(target=serve_gateway, args=(listener, case))
        process.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            httpx.get(f"{url}/attempts", timeout=30)
            yield url
        finally:
            process.terminate()
            process.join()


def time_task_burst(url: str) -> float:
    async def time_burst() -> float:
        async with AsyncGatewayClient(url) as client:
            start = time.perf_counter()
            await asyncio.gather(
                *(client.chat("m", "Hello", max_tokens=OUTPUT_TOKENS) for _ in range(REQUEST_COUNT))
            )
            return time.perf_counter() - start

    return asyncio.run(time_burst())


def time_thread_burst(url: str) -> float:
    with GatewayClient(url) as client, ThreadPoolExecutor(REQUEST_COUNT) as executor:
        # Without the barrier, late threads would find an existing queue and waste no attempts.
        barrier, start_times = threading.Barrier(REQUEST_COUNT), []

        def send_request(_: int) -> None:
            barrier.wait()
            start_times.append(time.perf_counter())
            client.chat("m", "Hello", max_tokens=OUTPUT_TOKENS)

        list(executor.map(send_request, range(REQUEST_COUNT)))
        return time.perf_counter() - min(start_times)


CLIENTS = {"tasks": time_task_burst, "threads": time_thread_burst}


def format_median_and_range(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    runs = {(case.name, client): [] for case in CASES for client in CLIENTS}
    missed_target = False
    # Interleaved, so that a load spike on the machine does not affect only one case.
    for _ in range(repeats):
        for case in CASES:
            for client, time_burst in CLIENTS.items():
                with run_gateway_process(case) as url:
                    slowdown = time_burst(url) / case.min_duration
                    attempts = httpx.get(f"{url}/attempts").json() / REQUEST_COUNT
                runs[case.name, client].append((attempts, slowdown))
                missed_target |= case.has_target and (attempts > MAX_ATTEMPTS or slowdown > MAX_SLOWDOWN)

    print(f"{REQUEST_COUNT} concurrent requests, all served. Median (range) of {repeats} runs.")
    print(f"{'limit':30}{'client':14}{'attempts per request':22}time / minimum")
    for (name, client), results in runs.items():
        attempts, slowdowns = zip(*results, strict=True)
        print(
            f"{name:30}{client:14}{format_median_and_range(attempts):22}{format_median_and_range(slowdowns)}"
        )
    if missed_target:
        raise SystemExit("A run missed the target.")


if __name__ == "__main__":
    main()
