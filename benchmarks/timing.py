"""In-process timing of ASGI apps, with no server and no sockets."""

import asyncio
import itertools
import json
import statistics
import time

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

CHAT_PATH = "/v1/chat/completions"
REQUEST_BODY = json.dumps(
    {
        "model": "llama-4",
        "max_tokens": 256,
        "messages": [
            {"role": "system", "content": "You are a careful assistant. Answer in one short paragraph."},
            {"role": "user", "content": "Why does a sliding window admit less at its peak than a fixed one?"},
        ],
    }
).encode()


def _make_response_body(output_tokens):
    content = "A fixed window forgets everything at once. " * (output_tokens // 10)
    usage = {"prompt_tokens": 41, "completion_tokens": output_tokens, "total_tokens": 41 + output_tokens}
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
    fields = {"id": "chatcmpl-8f2c1d", "object": "chat.completion", "created": 1799000000, "model": "llama-4"}
    return json.dumps({**fields, "choices": [choice], "usage": usage}).encode()


# The sizes vary, so that no hold is exact and every settlement has an adjustment to apply.
RESPONSE_BODIES = itertools.cycle([_make_response_body(tokens) for tokens in (52, 17, 88, 40, 131, 26, 63)])


async def complete_chat(request):
    """Mock a model with no latency."""
    await request.body()
    return Response(next(RESPONSE_BODIES), media_type="application/json")


def make_app(handler=complete_chat):
    """Return a Starlette app that routes `CHAT_PATH` to `handler`."""
    return Starlette(routes=[Route(CHAT_PATH, handler, methods=["POST"])])


def make_workload(app, api_keys, body=REQUEST_BODY, expected_status=200, chunk_size=None):
    """Return a workload: a coroutine function that sends `request_count` requests to `app`.

    The requests use `api_keys` in round-robin order. `body` is sent in one message, or in messages of
    `chunk_size` bytes.
    """
    common_headers = [
        (b"host", b"localhost:8000"),
        (b"accept", b"application/json"),
        (b"accept-encoding", b"gzip, deflate"),
        (b"user-agent", b"benchmark"),
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
    ]
    header_lists = [[*common_headers, (b"authorization", f"Bearer {key}".encode())] for key in api_keys]
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "method": "POST",
        "scheme": "http",
        "path": CHAT_PATH,
        "root_path": "",
        "query_string": b"",
        "client": ("127.0.0.1", 50000),
        "server": ("127.0.0.1", 8000),
    }
    size = chunk_size or len(body)
    chunks = itertools.cycle(
        [(body[offset : offset + size], offset + size < len(body)) for offset in range(0, len(body), size)]
    )
    sent_count = 0

    async def receive():
        chunk, more_body = next(chunks)
        return {"type": "http.request", "body": chunk, "more_body": more_body}

    async def send(message):
        if message.get("status", expected_status) != expected_status:
            raise RuntimeError(f"expected status {expected_status}, got {message['status']}")

    async def send_requests(request_count):
        nonlocal sent_count
        for index in range(sent_count, sent_count + request_count):
            await app({**scope, "headers": header_lists[index % len(header_lists)]}, receive, send)
        sent_count += request_count

    return send_requests


async def measure_microseconds(workloads, request_count=500, round_count=61):
    """Return the median microseconds per request of each of `workloads`, after one warm-up round.

    The workloads are interleaved in each round, so that noise affects them equally.
    """
    samples = {label: [] for label in workloads}
    for workload in workloads.values():
        await workload(request_count)
    for _ in range(round_count):
        for label, workload in workloads.items():
            start = time.perf_counter()
            await workload(request_count)
            await asyncio.sleep(0)
            samples[label].append((time.perf_counter() - start) / request_count * 1e6)
    return {label: statistics.median(durations) for label, durations in samples.items()}


async def measure_overhead(workloads, **options):
    """Return the microseconds per request of each of `workloads`, minus those of the bare app."""
    timings = await measure_microseconds({"": make_workload(make_app(), ["key"]), **workloads}, **options)
    return {label: timings[label] - timings[""] for label in workloads}
