"""The overhead of each counter store per request, and the throughput of one Redis server.

    python -m benchmarks.stores

It starts a redis-server on loopback. The requests and limits are those of `benchmarks.overhead`, with metrics
disabled. A time is the median of 61 rounds of 500 requests, or 31 of 100 on Redis, minus the bare app's.
In each outage, 32 tasks send 400 requests each, and Redis is unavailable for half a second.
"""

import asyncio
import logging
import shutil
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.cli import create_parser, print_timing_table
from benchmarks.overhead import API_KEYS, create_middleware, make_config
from benchmarks.peers import HandWrittenMiddleware
from benchmarks.timing import make_app, make_workload, measure_overhead
from tests.support.redis import PROGRAM, RedisServer


async def start_middleware(stack, **storage):
    middleware = create_middleware(stack, make_config(storage=storage))
    await middleware.gateway.start()
    return middleware


async def compare_with_hand_written(heading, middleware, storage_url, **options):
    """Print the overhead of `middleware`, and of the hand-written one with counters at `storage_url`."""
    reference = "hand-written, sliding window"
    apps = {
        "gateway_middleware": middleware,
        reference: HandWrittenMiddleware(make_app(), API_KEYS, storage_url=storage_url),
        "hand-written, fixed window": HandWrittenMiddleware(
            make_app(), API_KEYS, "fixed-window", storage_url
        ),
    }
    workloads = {label: make_workload(app, API_KEYS.values()) for label, app in apps.items()}
    print_timing_table(heading, await measure_overhead(workloads, **options), reference)


async def measure_lmdb(stack, directory):
    middleware = await start_middleware(stack, dir=directory)
    # `dir` also enables metrics, which `benchmarks.overhead` measures.
    middleware.gateway.sinks.request_finished.clear()
    await compare_with_hand_written(
        "one host: gateway on LMDB, hand-written in memory", middleware, "memory://"
    )


async def measure_redis_latency(stack, redis):
    middleware = await start_middleware(stack, counters=redis.url, timeout=1)
    heading = "Redis, sequential requests"
    await compare_with_hand_written(heading, middleware, redis.url, request_count=100, round_count=31)


async def measure_redis_throughput(stack, redis, total_requests=20_000):
    def read_cpu_seconds():
        cpu_info = redis.client.info("cpu")
        return cpu_info["used_cpu_sys"] + cpu_info["used_cpu_user"]

    middleware = await start_middleware(stack, counters=redis.url, timeout=1)
    for concurrency in (1, 32):
        cpu_before, requests_per_task = read_cpu_seconds(), total_requests // concurrency
        await asyncio.gather(
            *(make_workload(middleware, API_KEYS.values())(requests_per_task) for _ in range(concurrency))
        )
        cpu_per_request = (read_cpu_seconds() - cpu_before) / (requests_per_task * concurrency)
        print(
            f"At a concurrency of {concurrency} in one worker, Redis uses {cpu_per_request * 1e6:.0f} µs "
            f"of CPU per request: {1 / cpu_per_request:,.0f} requests per second."
        )
    print()


async def sample_latencies(workload):
    latencies = []
    for _ in range(400):
        start = time.perf_counter()
        await workload(1)  # raises on any status but 200
        latencies.append(time.perf_counter() - start)
        await asyncio.sleep(0.005)
    return latencies


async def measure_redis_outages(stack, redis):
    print("| Redis is | requests | maximum latency |\n|---|---|---|")
    for label, begin_outage, end_outage in (
        ("suspended", redis.freeze, redis.thaw),
        ("killed", redis.kill, redis.start),
    ):
        workload = make_workload(await start_middleware(stack, counters=redis.url), API_KEYS.values())
        tasks = asyncio.gather(*(sample_latencies(workload) for _ in range(32)))
        await asyncio.sleep(0.3)
        await asyncio.to_thread(begin_outage)
        await asyncio.sleep(0.5)
        await asyncio.to_thread(end_outage)
        latencies = [latency for task_latencies in await tasks for latency in task_latencies]
        print(f"| {label} for 0.5 s | {len(latencies):,} | {max(latencies) * 1000:.0f} ms |")
    print()


async def main():
    with tempfile.TemporaryDirectory() as directory, RedisServer(Path(directory)) as redis:
        async with AsyncExitStack() as stack:
            await measure_lmdb(stack, directory)
        for run_benchmark in (measure_redis_latency, measure_redis_throughput, measure_redis_outages):
            async with AsyncExitStack() as stack:
                await run_benchmark(stack, redis)


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    if not shutil.which(PROGRAM):
        raise SystemExit(f"{PROGRAM} is not on the PATH. Install redis-server, or set REDIS_SERVER.")
    logging.disable()  # the outage warnings would be interleaved with the table's rows
    asyncio.run(main())
