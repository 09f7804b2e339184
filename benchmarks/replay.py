"""How accurately each limiter enforces a token limit on real traffic.

    python -m benchmarks.replay TRACE...

A trace is any file that `gateway plan` reads with no options, such as Azure's or Mooncake's. It is replayed
through the real middleware on an injected clock, with the service's TPM at half the trace's mean. Each prompt
has four characters per token, plus or minus 10%, and `max_tokens` is 4,096. A response takes 0.3 s plus 20 ms
per output token. A request's tokens count at its admission time.

"Served" is the tokens admitted, divided by those admitted by an exact sliding window that knows each
request's size in advance. "Peak" is the maximum over any 60 seconds, divided by the limit.
"""

import asyncio
import heapq
import json
import random
from collections import deque
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from limits import parse
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from benchmarks.cli import create_parser
from benchmarks.timing import CHAT_PATH
from gateway_middleware import GatewayMiddleware
from gateway_middleware.planner.request_log import TraceError, read_trace

START_TIME = 1_800_000_000
CHAT_SCOPE = {"type": "http", "method": "POST", "path": CHAT_PATH, "headers": []}
_FILLER_TEXT = "the quick brown fox jumps over a lazy dog and "


class TraceRow(NamedTuple):
    """One request of a trace: its arrival time and its token counts."""

    at: float
    input: int
    output: int
    cached: int = 0

    @property
    def tokens(self):
        return self.input + self.output

    @property
    def ends_at(self):
        return self.at + 0.3 + 0.02 * self.output


def read_rows(path):
    try:
        trace = read_trace(path).trace
    except (TraceError, OSError) as error:
        raise SystemExit(
            f"{error}\nTRACE must be a file that `gateway plan` reads with no options."
        ) from None
    records = zip(trace.time, trace.input, trace.output, trace.cached, strict=True)
    return [TraceRow(START_TIME + (timestamp - trace.time[0]), *tokens) for timestamp, *tokens in records]


def sum_tokens(rows):
    return sum(row.tokens for row in rows)


def compute_mean_tpm(rows):
    return sum_tokens(rows) / (rows[-1].at - rows[0].at) * 60


def compute_peak_tpm(rows):
    peak_tokens = window_tokens = oldest_index = 0
    for row in rows:
        window_tokens += row.tokens
        while rows[oldest_index].at + 60 <= row.at:
            window_tokens -= rows[oldest_index].tokens
            oldest_index += 1
        peak_tokens = max(peak_tokens, window_tokens)
    return peak_tokens


def generate_request_body(row, rng):
    """Return a chat request with four characters per input token of `row`, plus or minus 10%."""
    length = round(4 * row.input * rng.uniform(0.9, 1.1))
    message = {"role": "user", "content": (_FILLER_TEXT * (length // len(_FILLER_TEXT) + 1))[:length]}
    return json.dumps({"model": "m", "max_tokens": 4096, "messages": [message]}).encode()


async def send_usage_response(send, row, **extra_usage):
    usage = {"prompt_tokens": row.input, "completion_tokens": row.output, **extra_usage}
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": json.dumps({"usage": usage}).encode()})


def replay_exact_window(rows, tpm):
    """Return the rows that a sliding window admits if it knows every size in advance."""
    admitted_rows, window, window_tokens = [], deque(), 0
    for row in rows:
        while window and window[0].at + 60 <= row.at:
            window_tokens -= window.popleft().tokens
        if window_tokens + row.tokens <= tpm:
            window_tokens += row.tokens
            window.append(row)
            admitted_rows.append(row)
    return admitted_rows


def replay_fixed_window(rows, tpm):
    """Return the rows that `limits` admits if it is checked before a request and incremented after it."""
    admitted_rows, in_flight, now = [], [], START_TIME
    with mock.patch("time.time", lambda: now):  # noqa: PT008 (`now` is reassigned)
        limiter, rate = FixedWindowRateLimiter(MemoryStorage()), parse(f"{tpm}/minute")
        for row in rows:
            while in_flight and in_flight[0][0] <= row.at:
                now, tokens = heapq.heappop(in_flight)
                limiter.hit(rate, "service", cost=tokens)
            now = row.at
            if limiter.test(rate, "service"):
                admitted_rows.append(row)
                heapq.heappush(in_flight, (row.ends_at, row.tokens))
    return admitted_rows


async def replay_gateway(rows, config, seed=0):
    """Return the rows that the middleware admits, each with the name of the endpoint that served it."""
    rng, admissions, in_flight, now = random.Random(seed), [], [], START_TIME

    async def model_app(scope, receive, send):
        row, finished = scope["row"], asyncio.Event()
        heapq.heappush(in_flight, (row.ends_at, id(finished), finished, asyncio.current_task()))
        await finished.wait()
        await send_usage_response(send, row, prompt_tokens_details={"cached_tokens": row.cached})

    async def send_request(row):
        body = generate_request_body(row, rng)

        async def receive():
            return {"type": "http.request", "body": body}

        async def send(message):
            if message.get("status") == 200:
                admissions.append((row, dict(message["headers"])[b"x-gateway-endpoint"].decode()))

        await middleware({**CHAT_SCOPE, "row": row}, receive, send)

    async def finish_requests(until):
        nonlocal now
        while in_flight and in_flight[0][0] <= until:
            now, _, finished, task = heapq.heappop(in_flight)
            finished.set()
            await task

    middleware = GatewayMiddleware(model_app, config, clock=lambda: now)
    async with asyncio.TaskGroup() as tasks:
        for row in rows:
            await finish_requests(until=row.at)
            now = row.at
            tasks.create_task(send_request(row))
            await asyncio.sleep(0)
        await finish_requests(until=float("inf"))
    return sorted(admissions)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=0.5, help="the limit, divided by the trace's mean TPM")
    arguments = parser.parse_args()
    print("| trace | limiter | served | peak |\n|---|---|---|---|")
    for path in arguments.traces:
        rows = read_rows(path)
        tpm = int(arguments.share * compute_mean_tpm(rows))
        exact_tokens = sum_tokens(replay_exact_window(rows, tpm))
        results = {}
        for hold in ("learned", "max_tokens", "none"):
            config = {"services": {"chat": {"hold": hold, "limits": {"service": {"tpm": tpm}}}}}
            admissions = asyncio.run(replay_gateway(rows, config, arguments.seed))
            results[f'`hold = "{hold}"`'] = [row for row, _ in admissions]
        results["`limits` fixed window"] = replay_fixed_window(rows, tpm)
        for limiter, admitted_rows in results.items():
            served_ratio = sum_tokens(admitted_rows) / exact_tokens
            peak_ratio = compute_peak_tpm(admitted_rows) / tpm
            print(f"| {path.stem} | {limiter} | {served_ratio:.3f} | {peak_ratio:.3f} |")


if __name__ == "__main__":
    main()
