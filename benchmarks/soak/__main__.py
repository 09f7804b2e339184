"""A soak test of one `gateway serve` worker: no resource may grow, no hold stay unsettled, no secret leak.

    python -m benchmarks.soak [--minutes 10] [--rate 30]

The load has streaming and non-streaming requests, disconnects at each stage, queueing, a flapping fallback,
valid and invalid config edits, API writes, and a constant turnover of principals. Everything is on loopback.
The worker caches a principal for about three minutes, so memory is checked only in a run of ten or more.
It reads /proc, so it needs Linux.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.cli import create_parser
from benchmarks.proxies.launch import read_cpu_seconds, read_resident_megabytes, run_server
from benchmarks.soak.load import SECRET, SERVICES, LoadGenerator
from benchmarks.soak.upstream import USAGE, MockUpstream

# The allowed increase from the third fifth of a run to the last.
MAX_GROWTH = {
    "resident memory, MB": 2,
    "allocated blocks": 10_000,
    "open files": 10,
    "threads": 2,
    "tasks": 20,
}
MEMORY_RESOURCES = "resident memory, MB", "allocated blocks"
# Longer than the worker's idle timeouts for threads and connections.
IDLE_TIMEOUT_SECONDS = 40


class Check(NamedTuple):
    label: str
    value: object
    passed: bool | None
    """None if the value is only reported."""


def sample_resources(pid, statistics_path):
    statistics = json.loads(statistics_path.read_text())
    file_count, thread_count = (len(list(Path(f"/proc/{pid}/{name}").iterdir())) for name in ("fd", "task"))
    values = read_resident_megabytes(pid), statistics["blocks"], file_count, thread_count, statistics["tasks"]
    return dict(zip(MAX_GROWTH, values, strict=True))


def check_growth(samples, minutes):
    fifths = [samples[len(samples) * index // 5 : len(samples) * (index + 1) // 5] for index in range(5)]
    for resource, max_growth in MAX_GROWTH.items():
        medians = [median(sample[resource] for sample in fifth) for fifth in fifths]
        is_enforced = minutes >= 10 or resource not in MEMORY_RESOURCES
        trend = " → ".join(f"{value:,.{1 if 'MB' in resource else 0}f}" for value in medians)
        passed = medians[4] - medians[2] <= max_growth if is_enforced else None
        yield Check(f"{resource}, by fifth of the run", trend, passed)


async def check_accounting(load, hold_counts):
    """Check `hold_counts`, and compare the counters with the usage history and with the clients' counts."""
    created, settled = hold_counts["created"], hold_counts["settled"]
    passed = created == settled > 0 and not hold_counts["settled_twice"]
    yield Check("holds settled exactly once", f"{settled:,} of {created:,}", passed)
    usage_rows = (await load.call_api("GET", "/usage?by=service&limit=1000"))["items"]
    recorded_counts = {row["service"]: row["requests"] for row in usage_rows}
    for service in SERVICES:
        limits = (await load.call_api("GET", f"/services/{service}/quota"))["limits"]
        used = {limit["dimension"]: limit["used"] for limit in limits if limit["level"] == "service"}
        admitted, recorded = used["requests"], recorded_counts[service]
        label = f"`{service}`: admitted requests in the history"
        yield Check(label, f"{recorded:,} of {admitted:,}", recorded == admitted)
        if service == "exact":
            consumed, reported = used["tokens"], load.exact_success_count * sum(USAGE.values())
            label = "`exact`: tokens consumed and reported"
            yield Check(label, f"{consumed:,} and {reported:,}", consumed == reported)
    metrics = [await load.call_api("GET", f"/services/{service}/metrics?step=day") for service in SERVICES]
    queued_count = sum(service_metrics["total"]["waits"] for service_metrics in metrics)
    yield Check("queued requests", f"{queued_count:,}", queued_count > 0)


def check_output(load, log_text, storage_directory):
    """Check the log, the responses and the stored files for secrets and for internal errors."""
    lines = log_text.splitlines()
    leak_count = sum(SECRET in line for line in lines)
    yield Check("log lines with a key or prompt", f"{leak_count} of {len(lines):,}", not leak_count)
    summary = f"{dict(load.leaks) or 0} of {load.response_count:,}"
    yield Check("responses and scrapes with a key or prompt", summary, not load.leaks)
    files = [file for file in storage_directory.rglob("*") if file.is_file()]
    leak_count = sum(SECRET.encode() in file.read_bytes() for file in files)
    yield Check("stored files with a key or prompt", f"{leak_count} of {len(files)}", not leak_count)
    error_count = log_text.count("Traceback") + load.internal_error_count
    yield Check("tracebacks and internal errors", error_count, not error_count)


async def run_soak(load, worker, upstreams, directory, minutes, rate):
    """Run `load` for `minutes`, and return the checks."""
    statistics_path, stop_event, samples = directory / "statistics.json", asyncio.Event(), []
    await load.call_api("GET", "/services")
    initial_sample, cpu_before = sample_resources(worker.pid, statistics_path), read_cpu_seconds(worker.pid)
    async with asyncio.TaskGroup() as tasks:
        fault_task = tasks.create_task(upstreams[1].cycle_modes(interval=3))
        tasks.create_task(load.send_requests(rate, stop_event))
        tasks.create_task(load.edit_config(stop_event))
        tasks.create_task(load.manage_resources(stop_event))
        deadline = time.monotonic() + minutes * 60
        while time.monotonic() < deadline:
            await asyncio.sleep(1)
            samples.append(sample_resources(worker.pid, statistics_path))
        stop_event.set()
        fault_task.cancel()
    cpu_ratio = (read_cpu_seconds(worker.pid) - cpu_before) / minutes / 60

    await load.session.close()
    for _ in range(IDLE_TIMEOUT_SECONDS):
        await asyncio.sleep(1)
        final_sample = sample_resources(worker.pid, statistics_path)
        if final_sample["open files"] <= initial_sample["open files"]:
            break
    checks = [Check("worker CPU", f"{cpu_ratio:.0%} of a core", None), *check_growth(samples, minutes)]
    # aiohttp's pool and anyio's thread pool may each keep one or two background tasks.
    for resource in ("open files", "tasks"):
        before, after = initial_sample[resource], final_sample[resource]
        label = f"{resource} when idle, before and after"
        checks.append(Check(label, f"{before} → {after}", after <= before + 2))
    open_count = sum(upstream.open_count for upstream in upstreams)
    checks.append(Check("upstream requests still open", open_count, not open_count))
    hold_counts = json.loads(statistics_path.read_text())["holds"]
    async with aiohttp.ClientSession() as load.session:
        checks += [check async for check in check_accounting(load, hold_counts)]
    return [*checks, *check_output(load, worker.log_path.read_text(), directory / "state")]


async def main(minutes, rate, directory):
    upstreams = MockUpstream(), MockUpstream()
    for upstream in upstreams:
        await upstream.start()
    load = LoadGenerator(directory / "gateway.toml", *upstreams)
    command = [sys.executable, "-m", "benchmarks.soak.worker", directory / "statistics.json"]
    with run_server([*command, "serve", directory / "gateway.toml", "--port", "{port}"]) as worker:
        load.url = worker.url
        async with aiohttp.ClientSession() as load.session:
            checks = await run_soak(load, worker, upstreams, directory, minutes, rate)
        passed = all(check.passed is not False for check in checks)
        if not passed:
            lines = worker.log_path.read_text().splitlines()
            print(*[line for line in lines if not line.startswith("{")][-20:], sep="\n", file=sys.stderr)
    for upstream in upstreams:
        await upstream.stop()

    print(f"| {minutes:g} minutes, {len(load.principals):,} principals | | |\n|---|---|---|")
    for label, count in sorted(load.counts.items()):
        print(f"| {label} | {count:,} | |")
    for check in checks:
        status = {None: "", True: "ok", False: "**FAILED**"}[check.passed]
        print(f"| {check.label} | {check.value} | {status} |")
    return passed


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=float, default=30, help="requests per second")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(0 if uvloop.run(main(arguments.minutes, arguments.rate, Path(directory))) else "FAILED")
