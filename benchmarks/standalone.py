"""`gateway serve` compared with LiteLLM's proxy and a bare aiohttp proxy. Needs Linux, wrk and .venv-peers.

    python -m benchmarks.standalone [--rounds 5] [--seconds 5]

Each has one worker on uvloop and the same zero-latency upstream. The two gateways check an API key, apply QPM
and TPM per user and per service, send rate-limit headers and log one line per request to a file. Neither has
a database. The proxies' runs are interleaved, and every result is the median of the rounds.

wrk and the upstream compete for the same cores, so a proxy's CPU time per request is the more stable result.
"""

import json
import math
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import httpx

from benchmarks.cli import create_parser
from benchmarks.peers import HIGH_LIMIT
from benchmarks.proxies import launch
from benchmarks.proxies.footprint import measure_footprint
from benchmarks.timing import CHAT_PATH, REQUEST_BODY

GATEWAY, LITELLM, BARE_PROXY = "gateway serve", "LiteLLM", "bare aiohttp proxy"
PROXIES = {GATEWAY: launch.run_gateway, LITELLM: launch.run_litellm, BARE_PROXY: launch.run_bare_proxy}
CONNECTION_COUNTS = (1, 32, 256)
# wrk omits the requests in flight when it stops, so a slow proxy runs until those are a small fraction.
MIN_RESPONSES_PER_CONNECTION = 10
HIGH_LIMITS = {"qpm": HIGH_LIMIT, "tpm": HIGH_LIMIT}
LOW_USER_LIMITS = {"low-qpm": {"qpm": 3}, "low-tpm": {"tpm": 1000}}
USER_LIMITS = {"alice": HIGH_LIMITS, **LOW_USER_LIMITS}
API_KEY = launch.make_api_key("alice")


def verify_limits_enforced(name, server):
    """Exit unless `server` first admits and then denies each user in `LOW_USER_LIMITS`."""
    for user, limit in LOW_USER_LIMITS.items():
        statuses = [server.post_chat(launch.make_api_key(user), REQUEST_BODY).status_code for _ in range(30)]
        if statuses[0] != 200 or statuses[-1] != 429:
            raise SystemExit(f"{name} does not enforce {limit}: expected 200 and then 429, got {statuses}.")
        print(f"- {name} admitted {statuses.count(200)} of {len(statuses)} requests at {limit}.")


def wait_until_idle(server):
    """Wait for the requests that wrk left in flight, so that they do not overlap the next proxy's run."""
    previous_cpu = -1
    while (current_cpu := launch.read_cpu_seconds(server.pid)) - previous_cpu > 0.015:
        previous_cpu = current_cpu
        time.sleep(0.25)


def run_wrk(name, server, upstream, connection_count, seconds):
    """Return the results of one wrk run. Exit unless every response was the upstream's 200."""

    def fetch_upstream_count():
        return httpx.get(upstream.url, **launch.HTTP_OPTIONS).json()

    script = Path(launch.__file__).with_name("post.lua")
    command = ["wrk", "-t1", f"-c{connection_count}", f"-d{seconds}s", "--timeout", "60s", "-s", script]
    count_before, cpu_before = fetch_upstream_count(), launch.read_cpu_seconds(server.pid)
    output = subprocess.check_output(
        [*command, server.url + CHAT_PATH, "--", API_KEY, REQUEST_BODY], text=True
    )
    wait_until_idle(server)
    forwarded_count = fetch_upstream_count() - count_before
    cpu_seconds = launch.read_cpu_seconds(server.pid) - cpu_before
    run = json.loads(output.splitlines()[-1])
    if run["failures"] or not 0 < run["responses"] <= forwarded_count:
        raise SystemExit(f"{name} failed under load. The upstream got {forwarded_count} requests:\n{output}")
    return run | {"rate": run["responses"] / run["seconds"], "cpu_us": cpu_seconds / forwarded_count * 1e6}


def measure_throughput(upstream, round_count, min_seconds):
    """Print the requests per second, and return each proxy's resident megabytes after the load."""
    results, warm_up_rates = defaultdict(list), {}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(run_proxy(upstream, USER_LIMITS, HIGH_LIMITS))
            for name, run_proxy in PROXIES.items()
        }
        for name, server in servers.items():
            if name != BARE_PROXY:
                verify_limits_enforced(name, server)
            warm_up_rates[name] = run_wrk(name, server, upstream, 1, 3)["rate"]
        for _ in range(round_count):
            for connection_count in CONNECTION_COUNTS:
                for name, server in servers.items():
                    min_responses = MIN_RESPONSES_PER_CONNECTION * connection_count
                    seconds = max(min_seconds, math.ceil(min_responses / warm_up_rates[name]))
                    run = run_wrk(name, server, upstream, connection_count, seconds)
                    results[connection_count, name].append(run)
        megabytes = {name: launch.read_resident_megabytes(server.pid) for name, server in servers.items()}

    print(
        "\n| connections | proxy | requests per second | range | gateway ÷ proxy | CPU µs per request ",
        end="",
    )
    print("| p50 ms | p99 ms |\n|---|---|---|---|---|---|---|---|")
    for (connection_count, name), runs in results.items():
        rates = [run["rate"] for run in runs]
        gateway_runs = results[connection_count, GATEWAY]
        ratio = median(run["rate"] / rate for run, rate in zip(gateway_runs, rates, strict=True))
        cpu_us, p50, p99 = (median(run[field] for run in runs) for field in ("cpu_us", "p50_ms", "p99_ms"))
        print(
            f"| {connection_count} | {name} | {median(rates):,.0f} | {min(rates):,.0f} to {max(rates):,.0f} "
            f"| {ratio:.2f} | {cpu_us:,.0f} | {p50:,.2f} | {p99:,.2f} |"
        )
    return megabytes


def measure_startup(upstream, round_count, megabytes_after_load):
    """Print the time from launch to the first model response, and the resident memory."""
    samples = defaultdict(list)
    for _ in range(round_count):
        for name, run_proxy in PROXIES.items():
            with run_proxy(upstream, USER_LIMITS, HIGH_LIMITS) as server:
                server.post_chat(API_KEY, REQUEST_BODY).raise_for_status()
                seconds = time.perf_counter() - server.launched_at
                samples[name].append((seconds, launch.read_resident_megabytes(server.pid)))
    print("\n| proxy | launch to first response, s | MB at startup | MB after the load |\n|---|---|---|---|")
    for name, proxy_samples in samples.items():
        seconds, megabytes = map(median, zip(*proxy_samples, strict=True))
        print(f"| {name} | {seconds:.2f} | {megabytes:,.0f} | {megabytes_after_load[name]:,.0f} |")


def measure_commands(round_count=21):
    """Print the duration of each command, including interpreter startup."""
    commands = {
        "import httpx": [sys.executable, "-c", "import httpx"],
        "gateway --help": [Path(sys.executable).with_name("gateway"), "--help"],
    }
    samples = defaultdict(list)
    for _ in range(round_count):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.check_output(command)
            samples[name].append((time.perf_counter() - start) * 1000)
    print("\n| command | ms | ratio |\n|---|---|---|")
    for name, durations in samples.items():
        milliseconds = median(durations)
        print(f"| `{name}` | {milliseconds:.0f} | {milliseconds / median(samples['import httpx']):.2f} |")


def measure_install_sizes():
    print("\n| install | packages | MB |\n|---|---|---|")
    for requirement, venv in (
        ("gateway-middleware", Path(sys.prefix)),
        ("litellm[proxy]", launch.PEERS_VENV),
    ):
        package_count, megabytes = measure_footprint(requirement, venv)
        print(f"| `{requirement}` | {package_count} | {megabytes:,.0f} |")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs per proxy (default: 5)")
    parser.add_argument("--seconds", type=int, default=5, help="minimum duration of a run (default: 5)")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    if not shutil.which("wrk"):
        raise SystemExit("wrk is not on the PATH. Install it, for example with `apt-get install wrk`.")
    launch.require_litellm()
    with launch.run_upstream() as upstream:
        megabytes_after_load = measure_throughput(upstream, arguments.rounds, arguments.seconds)
        measure_startup(upstream, arguments.rounds, megabytes_after_load)
    measure_commands()
    measure_install_sizes()


if __name__ == "__main__":
    main()
