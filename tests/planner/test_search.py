import random
from decimal import Decimal

import pytest
from msgspec.structs import replace

from benchmarks.planner import aggregate_by_minute, build_trace, measure_overflow
from benchmarks.replay import START_TIME, TraceRow
from gateway_middleware.config import Model
from gateway_middleware.config.schema import Price
from gateway_middleware.planner.search import PlanningError, plan_from_minutes, plan_from_trace
from gateway_middleware.planner.traffic import MinuteTotals, Trace

MODEL = Model(
    tokens_per_unit=1000,
    output_weight=4,
    cached_weight=0,
    unit_step=10,
    unit_price={1: Decimal(60), 3: Decimal(51)},
)
PRICE = Price(input=Decimal(2), cached=Decimal("0.2"), output=Decimal(8))


def generate_traffic(seed, count=600, gap=1.0, prompt=7.0, output=5.0, cached=0.0):
    rng, time, rows = random.Random(seed), START_TIME, []
    for index in range(count):
        time += rng.expovariate((3 if index % 200 < 60 else 1) / gap)
        input_tokens = int(rng.lognormvariate(prompt, 1))
        output_tokens = min(
            int(rng.lognormvariate(output, 1)), 4096
        )  # the `max_tokens` that the replay sends
        rows.append(TraceRow(time, input_tokens, output_tokens, int(input_tokens * cached)))
    return rows


def get_overflow_by_units(plan):
    return {option.units: option.overflow_share for option in plan.options}


@pytest.mark.parametrize(
    ("shape", "hold"),
    [
        ({}, "learned"),
        ({}, "none"),
        ({"cached": 0.9, "output": 6}, "learned"),
        ({"output": 7, "prompt": 5, "gap": 10}, "learned"),
        ({"prompt": 9, "gap": 30}, "learned"),
    ],
    ids=["chat", "no holds", "mostly cached", "responses that leave debt", "prompts near the capacity"],
)
async def test_overflow_is_within_two_points_of_the_middleware(shape, hold):
    rows = generate_traffic(1, **shape)
    plan = plan_from_trace(build_trace(rows), MODEL, PRICE, use_holds=hold != "none")
    for fraction in (0.05, 0.3, 0.6, 1):
        units = max(round(plan.peak.units * fraction, -1), 10)
        expected = await measure_overflow(rows, MODEL, int(units), hold)
        assert get_overflow_by_units(plan)[units] == pytest.approx(expected, abs=0.02), units


def test_overflow_at_a_capacity_is_independent_of_other_capacities():
    trace = build_trace(generate_traffic(2, output=7, gap=5))
    fine, coarse = (
        get_overflow_by_units(plan_from_trace(trace, replace(MODEL, unit_step=step), PRICE))
        for step in (10, 30)
    )
    assert len(fine.keys() & coarse.keys()) > 5
    assert all(fine[units] == coarse[units] for units in fine.keys() & coarse.keys())


@pytest.mark.parametrize("seed", range(30))
def test_peak_is_the_fewest_units_with_no_overflow(seed):
    rng = random.Random(seed)
    rows = generate_traffic(
        seed, 40, rng.choice([10, 50, 500]), rng.uniform(1, 10), rng.uniform(1, 9), rng.random()
    )
    model = replace(MODEL, unit_step=1, output_weight=rng.choice([0, 1, 8]), cached_weight=rng.choice([0, 2]))
    plan = plan_from_trace(build_trace(rows), model, PRICE, use_holds=seed % 3 > 0)
    assert plan.peak.overflow_share == 0
    assert all(
        0 < ratio <= 1 for units, ratio in get_overflow_by_units(plan).items() if units < plan.peak.units
    )


def test_zero_units_cost_the_trace_at_fallback_prices_scaled_to_a_month():
    one_hour = Trace([0, 3600], [1_000_000, 1_000_000], [500_000, 0], [0, 250_000])
    nothing = plan_from_trace(one_hour, MODEL, PRICE).no_reservation
    assert (nothing.units, nothing.overflow_share) == (0, 1)
    assert nothing.monthly_cost == (3 + Decimal("0.1") + 2) * 730


def test_cost_is_the_reservation_plus_each_token_type_at_its_price():
    # Ten units hold 10,000 tokens a minute, so only the last request overflows.
    two_hours = Trace([0, 3600, 7200], [1000, 2000, 50_000], [0, 500, 20_000], [100, 200, 1000])
    plan = plan_from_trace(two_hours, MODEL, PRICE)
    ten_unit_options = {option.term_months: option for option in plan.options if option.units == 10}
    assert ten_unit_options[1].overflow_share == 34_000 / (1400 + 2300 + 34_000)
    # 30,000 at 2, 20,000 at 0.20 and 1,000 at 8 a million are 0.072, and a month has 365 such periods.
    assert (ten_unit_options[1].monthly_cost, ten_unit_options[3].monthly_cost) == (
        Decimal("626.28"),
        Decimal("536.28"),
    )
    assert plan.no_reservation.monthly_cost == Decimal("29.02")


def test_cheapest_reserves_the_baseline_and_overflows_the_burst():
    steady = [TraceRow(second, 1500, 0) for second in range(7200)]
    burst = [TraceRow(3000 + tenth / 10, 1500, 0) for tenth in range(600)]
    plan = plan_from_trace(build_trace(sorted(steady + burst)), replace(MODEL, unit_step=50), PRICE)
    assert (plan.cheapest.units, plan.cheapest.term_months) == (100, 3)
    assert plan.cheapest.overflow_share == pytest.approx(600 / 7800, abs=0.005)
    assert (plan.peak.units, plan.peak.monthly_cost) == (1000, 1000 * 51)
    assert plan.estimated.units == 100
    assert sorted(get_overflow_by_units(plan)) == list(range(0, 1001, 50))


def test_zero_units_are_cheapest_when_the_fallback_is_cheap():
    plan = plan_from_trace(build_trace(generate_traffic(3)), MODEL, Price(input=Decimal("0.01")))
    assert plan.cheapest == plan.no_reservation


def test_options_respect_unit_bounds_and_the_peak_does_not():
    trace = build_trace(generate_traffic(3))
    plan = plan_from_trace(trace, replace(MODEL, min_units=30, max_units=55), PRICE)
    assert sorted(get_overflow_by_units(plan)) == [0, 30, 40, 50]
    assert plan.cheapest.units == 50
    assert plan.peak == plan_from_trace(trace, MODEL, PRICE).peak


def test_sampled_search_finds_the_peak_and_the_cheapest_exactly():
    model = replace(MODEL, tokens_per_unit=5, unit_step=1, unit_price={1: Decimal("0.3")})
    plan = plan_from_trace(build_trace(generate_traffic(4, 300)), model, PRICE)
    assert len(plan.options) < 3000 < 20_000 < plan.peak.units
    assert get_overflow_by_units(plan)[plan.peak.units - 1] > 0
    assert {plan.cheapest.units - 1, plan.cheapest.units + 1} <= get_overflow_by_units(plan).keys()
    sample = plan.sample_unit_counts(20)
    assert len(sample) <= 25
    assert {0, plan.cheapest.units, plan.estimated.units, plan.peak.units} <= set(sample)


def test_progress_is_monotonic_and_ends_at_one():
    fractions = []
    plan_from_trace(
        build_trace(generate_traffic(5, 11_000)),
        replace(MODEL, unit_step=200),
        PRICE,
        progress=fractions.append,
    )
    assert fractions == sorted(fractions)
    assert 0 < fractions[-2] < fractions[-1] == 1


def test_minute_totals_approximate_the_replay():
    rows = generate_traffic(6, 6000, gap=0.2, cached=0.3)
    replayed = plan_from_trace(build_trace(rows), MODEL, PRICE)
    coarse = plan_from_minutes(reversed(aggregate_by_minute(rows)), MODEL, PRICE, seconds=replayed.seconds)
    assert (coarse.no_reservation, coarse.estimated.units) == (
        replayed.no_reservation,
        replayed.estimated.units,
    )
    for units, ratio in get_overflow_by_units(replayed).items():
        assert get_overflow_by_units(coarse).get(units, 0) == pytest.approx(ratio, abs=0.04)


def test_idle_minutes_count_in_the_period():
    busy = [MinuteTotals(10_000, 95_000, 0, 0)] * 60
    hour, two_hours = (plan_from_minutes(busy, MODEL, PRICE, seconds=seconds) for seconds in (3600, 7200))
    assert hour.no_reservation.monthly_cost == 2 * two_hours.no_reservation.monthly_cost
    assert hour.peak.units == two_hours.peak.units == 100
    assert get_overflow_by_units(hour)[50] == pytest.approx(45 / 95, abs=0.001)


def test_insufficient_traffic_is_rejected():
    with pytest.raises(PlanningError, match="covers 5 seconds"):
        plan_from_trace(Trace([0, 5], [1, 1], [0, 0], [1, 1]), MODEL, PRICE)
    with pytest.raises(PlanningError, match="no weighted tokens"):
        plan_from_trace(Trace([], [], [], []), MODEL, PRICE)
    with pytest.raises(PlanningError, match="no weighted tokens"):
        plan_from_minutes([MinuteTotals(0, 0, 0, 0)], MODEL, PRICE, seconds=3600)
