"""Concurrent streams through one `gateway serve` worker: none may be dropped, and no connection may leak.

    python -m benchmarks.streams [--streams 2000] [--seconds 10]

The mock model and the clients run in this process, on loopback. The model sends one event per second on each
stream. In the first round the streams complete, and in the other two the clients disconnect. It reads the
worker's sockets and memory from /proc, so it needs Linux.
"""

import asyncio
import json
import os
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.cli import create_parser
from benchmarks.proxies.launch import read_cpu_seconds, read_resident_megabytes
from benchmarks.soak.upstream import encode_event
from benchmarks.timing import CHAT_PATH

CONFIG_TEMPLATE = """
keys.alice.key = "alice-key"
[services.chat]
route = ["model"]
limits.service = {{ qpm = 1_000_000, tpm = 1_000_000_000 }}
limits.default_user = {{ tpm = 1_000_000_000 }}
[endpoints.model]
url = "http://127.0.0.1:{port}/v1"
"""
STREAM_REQUEST = {"model": "llama-4", "stream": True, "messages": [{"role": "user", "content": "Count."}]}


class StreamingUpstream:
    """Streams events that each carry their index and send time, until `should_finish` is set."""

    def __init__(self):
        self.open_count = self.sent_count = 0
        self.should_finish = False

    async def handle_request(self, request):
        await request.read()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self.open_count += 1
        try:
            await response.prepare(request)
            index = 0
            while not self.should_finish:
                await response.write(
                    encode_event(choices=[{"delta": {"content": f"{index} {time.monotonic()}"}}])
                )
                index, self.sent_count = index + 1, self.sent_count + 1
                await asyncio.sleep(1)
            await response.write(
                encode_event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": index})
            )
            await response.write_eof(b"data: [DONE]\n\n")
        except ConnectionError:
            pass
        finally:
            self.open_count -= 1
        return response


class StreamClients:
    """The clients of one round. `errors` counts the streams that were denied, truncated or lost an event."""

    def __init__(self):
        self.started_count = self.completed_count = self.event_count = 0
        self.delays = []
        self.errors = Counter()

    async def request_stream(self, session):
        try:
            async with session.post(CHAT_PATH, json=STREAM_REQUEST) as response:
                response.raise_for_status()
                await self._read_events(response)
        except (aiohttp.ClientError, ValueError, LookupError) as error:
            self.errors[type(error).__name__] += 1

    async def _read_events(self, response):
        expected_index = 0
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                self.completed_count += 1
                return
            if line.strip():
                index, sent_at = json.loads(line[6:])["choices"][0]["delta"]["content"].split()
                if int(index) != expected_index:
                    raise ValueError(f"expected event {expected_index}, got {index}")
                self.delays.append(time.monotonic() - float(sent_at))
                self.started_count += not expected_index
                expected_index, self.event_count = expected_index + 1, self.event_count + 1
        raise ValueError("the stream ended before [DONE]")


def count_sockets(pid):
    socket_count = 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            socket_count += os.readlink(descriptor).startswith("socket:")
    return socket_count


async def wait_until(condition, timeout=30):
    """Wait until `condition()` is true or `timeout` expires, and return the elapsed seconds."""
    start = time.monotonic()
    while not condition() and time.monotonic() < start + timeout:
        await asyncio.sleep(0.02)
    return time.monotonic() - start


async def run_round(url, pid, upstream, stream_count, seconds, idle_sockets, *, disconnect):
    """Print one round's results, and return whether it passed."""
    clients, upstream.should_finish, upstream.sent_count = StreamClients(), False, 0
    connector, headers = aiohttp.TCPConnector(limit=0), {"authorization": "Bearer alice-key"}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as session:
        tasks = [asyncio.create_task(clients.request_stream(session)) for _ in range(stream_count)]
        open_seconds = await wait_until(
            lambda: clients.started_count + clients.errors.total() >= stream_count
        )
        clients.delays.clear()
        cpu_before = read_cpu_seconds(pid)
        await asyncio.sleep(seconds)
        cpu_ratio, open_count = (read_cpu_seconds(pid) - cpu_before) / seconds, upstream.open_count
        percentiles, megabytes = statistics.quantiles(clients.delays, n=100), read_resident_megabytes(pid)
        print(f"\n{open_count:,} streams opened in {open_seconds:.1f} s, and kept open for {seconds} s")
        print(f"  worker: {count_sockets(pid):,} sockets, {megabytes:.0f} MB, {cpu_ratio:.0%} of a core")
        print(f"  event delay: p50 {percentiles[49] * 1000:.1f} ms, p99 {percentiles[98] * 1000:.1f} ms")
        upstream.should_finish = not disconnect
        if disconnect:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)

    # A connection whose response was fully read stays in the pool for a few seconds.
    close_seconds = await wait_until(lambda: not upstream.open_count and count_sockets(pid) <= idle_sockets)
    leaked_sockets = count_sockets(pid) - idle_sockets
    if disconnect:
        print("  the clients disconnected")
    else:
        print(f"  {clients.completed_count:,} completed")
        print(f"  {clients.event_count:,} of {upstream.sent_count:,} events received")
    print(f"  dropped: {dict(clients.errors) or 0}")
    print(
        f"  after {close_seconds:.1f} s: {leaked_sockets} leaked sockets, "
        f"{upstream.open_count} open upstream requests"
    )
    is_complete = (clients.completed_count, clients.event_count) == (stream_count, upstream.sent_count)
    has_leak = leaked_sockets > 0 or upstream.open_count
    return (disconnect or is_complete) and open_count == stream_count and not (clients.errors or has_leak)


async def main(stream_count, seconds, directory):
    upstream, app = StreamingUpstream(), web.Application()
    app.router.add_post(CHAT_PATH, upstream.handle_request)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=4096).start()
    (directory / "gateway.toml").write_text(CONFIG_TEMPLATE.format(port=listener.getsockname()[1]))

    access_log, error_log = directory / "access.log", directory / "error.log"
    with access_log.open("w") as stdout, error_log.open("w") as stderr:
        command = Path(sys.executable).with_name("gateway"), "serve", "--port", "0"
        worker = await asyncio.create_subprocess_exec(*command, cwd=directory, stdout=stdout, stderr=stderr)
    try:
        startup_seconds = await wait_until(lambda: "running on" in error_log.read_text())
        url = error_log.read_text().partition("running on ")[2].split()[0]
        idle_sockets, megabytes = count_sockets(worker.pid), read_resident_megabytes(worker.pid)
        print(f"Worker startup: {startup_seconds:.2f} s, {idle_sockets} sockets and {megabytes:.0f} MB")
        results = [
            await run_round(
                url, worker.pid, upstream, stream_count, seconds, idle_sockets, disconnect=disconnect
            )
            for disconnect in (False, True, True)
        ]
    finally:
        worker.terminate()
        await worker.wait()
        await runner.cleanup()
    entries = map(json.loads, access_log.read_text().splitlines())
    entry_counts = Counter((entry["status"], entry["complete"]) for entry in entries)
    warning_count = sum(" INFO " not in line for line in error_log.read_text().splitlines())
    print(f"\nAccess log, by (status, complete): {dict(entry_counts)}. Warnings and errors: {warning_count}")
    return all(results) and entry_counts.total() == len(results) * stream_count and not warning_count


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=10)
    arguments = parser.parse_args()
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(0 if uvloop.run(main(arguments.streams, arguments.seconds, Path(directory))) else "FAILED")
