"""The planner's accuracy against the real middleware, and its running time.

    python -m benchmarks.planner [TRACE...] [--rows 1000000]

Each trace goes through the real middleware as in `benchmarks.replay`, to a reserved endpoint with a
fallback, at unit counts from a tenth of the peak up to the peak. The overflow is compared with that of
`plan_from_trace`, and of `plan_from_minutes` on the trace's per-minute totals.

With `--rows`, `gateway plan` is timed end to end on a synthetic one-week trace with that number of rows.
"""

import asyncio
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

from benchmarks.cli import create_parser
from benchmarks.replay import read_rows, replay_gateway
from gateway_middleware.config import Model
from gateway_middleware.config.schema import Price
from gateway_middleware.planner.search import plan_from_minutes, plan_from_trace
from gateway_middleware.planner.traffic import MinuteTotals, Trace
from gateway_middleware.pricing import Weights

MODEL = Model(
    tokens_per_unit=4800, output_weight=4, cached_weight=0, unit_step=1, unit_price={1: Decimal(60)}
)
PRICE = Price(input=Decimal("0.5"), output=Decimal("1.5"))

CONFIG_TEMPLATE = """
[models.m]
tokens_per_unit = {tokens_per_unit}
output_weight = 4
cached_weight = 0
unit_step = {unit_step}
unit_price = {{ 1 = {price}, 3 = {discounted_price} }}
[endpoints.shared]
price = {{ input = 0.5, cached = 0.05, output = 1.5 }}
"""


def build_trace(rows):
    timestamps, input_tokens, output_tokens, cached_tokens = zip(*rows, strict=True)
    return Trace(timestamps, input_tokens, cached_tokens, output_tokens)


def aggregate_by_minute(rows):
    minutes = defaultdict(list)
    for row in rows:
        minutes[row.at // 60].append((1, row.input, row.cached, row.output))
    return [MinuteTotals(*map(sum, zip(*counts, strict=True))) for counts in minutes.values()]


async def measure_overflow(rows, model, units, hold="learned"):
    """Return the fraction of weighted tokens that the middleware sends to the fallback."""
    weights = Weights(model.output_weight, model.cached_weight)
    reserved_endpoint = {
        "capacity": "reserved",
        "tpm": units * model.tokens_per_unit,
        "output_weight": model.output_weight,
        "cached_weight": model.cached_weight,
    }
    config = {
        "services": {"chat": {"route": ["units", "app"], "hold": hold}},
        "endpoints": {"units": reserved_endpoint},
    }
    admissions = await replay_gateway(rows, config)
    assert len(admissions) == len(rows)
    tokens_by_endpoint = defaultdict(float)
    for row, endpoint in admissions:
        tokens_by_endpoint[endpoint] += weights.compute_weighted_sum(row.input, row.cached, row.output)
    return tokens_by_endpoint["app"] / sum(tokens_by_endpoint.values())


def measure_accuracy(path):
    rows = read_rows(path)
    trace_plan = plan_from_trace(build_trace(rows), MODEL, PRICE)
    minute_plan = plan_from_minutes(aggregate_by_minute(rows), MODEL, PRICE, seconds=trace_plan.seconds)
    predictions = [
        {option.units: option.overflow_share for option in plan.options} for plan in (trace_plan, minute_plan)
    ]
    for decile in range(1, 11):
        units = min(predictions[0], key=lambda count: abs(count - trace_plan.peak.units * decile / 10))
        actual = asyncio.run(measure_overflow(rows, MODEL, units))
        errors = (f"{100 * (prediction.get(units, 0) - actual):+.2f}" for prediction in predictions)
        print(f"| {path.stem} | {units} | {actual:.2%} | {' | '.join(errors)} |", flush=True)


def write_synthetic_trace(path, row_count):
    """Write a week of requests with log-normal sizes, and a daily peak rate of three times the minimum."""
    rng, elapsed, start = random.Random(0), 0.0, datetime(2027, 1, 4)
    with path.open("w") as file:
        file.write("timestamp,input_tokens,cached_tokens,output_tokens\n")
        for _ in range(row_count):
            rate = row_count / 604_800 * (1 + 0.5 * math.sin(elapsed / 86_400 * math.tau))
            elapsed += rng.expovariate(rate) * 0.87
            input_tokens, output_tokens = int(rng.lognormvariate(7.5, 1)), int(rng.lognormvariate(5, 1))
            cached_tokens = input_tokens // 2 * (rng.random() < 0.4)
            file.write(
                f"{start + timedelta(seconds=elapsed)},{input_tokens},{cached_tokens},{output_tokens}\n"
            )


def read_child_cpu_seconds():
    return os.times().children_user + os.times().children_system


def measure_command(row_count):
    print("| rows | tokens per unit | step | seconds | CPU seconds |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        trace_path, config_path = Path(directory, "week.csv"), Path(directory, "gateway.toml")
        write_synthetic_trace(trace_path, row_count)
        command = [Path(sys.executable).with_name("gateway"), "plan", trace_path, "--config", config_path]
        for tokens_per_unit, unit_step in ((4800, 50), (4800, 1), (10, 1)):
            price = Decimal(tokens_per_unit) / 80
            prices = {"price": price, "discounted_price": price * Decimal("0.85")}
            config_path.write_text(
                CONFIG_TEMPLATE.format(tokens_per_unit=tokens_per_unit, unit_step=unit_step, **prices)
            )
            start, cpu_before = time.perf_counter(), read_child_cpu_seconds()
            subprocess.run(
                [*command, "--model=m", "--fallback=shared"], check=True, stdout=subprocess.DEVNULL
            )
            seconds, cpu_seconds = time.perf_counter() - start, read_child_cpu_seconds() - cpu_before
            print(
                f"| {row_count:,} | {tokens_per_unit:,} | {unit_step} | {seconds:.1f} | {cpu_seconds:.1f} |",
                flush=True,
            )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, help="also time `gateway plan` on this number of rows")
    arguments = parser.parse_args()
    if not (arguments.traces or arguments.rows):
        parser.error("a trace or --rows is required")
    if arguments.traces:
        print(
            "| trace | units | actual overflow | error from requests, points | error from minutes, points |"
        )
        print("|---|---|---|---|---|")
    for path in arguments.traces:
        measure_accuracy(path)
    if arguments.rows:
        measure_command(arguments.rows)


if __name__ == "__main__":
    main()
