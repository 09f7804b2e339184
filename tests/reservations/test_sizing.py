"""Sizing and prices. The prices are fictitious."""

from decimal import Decimal

import pytest

from gateway_client.wire.models import Workload
from gateway_middleware.config import Model
from gateway_middleware.reservations.sizing import estimate_units

AZURE_MODEL = {"tokens_per_unit": 3400, "output_weight": 8, "cached_weight": 0, "unit_step": 5}


def estimate_workload(model, rpm, input_tokens, output_tokens, hit_rate=0):
    workload = Workload(
        requests_per_minute=rpm,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_hit_rate=hit_rate,
    )
    return estimate_units(Model(**{"unit_price": {1: Decimal(60)}, **model}), workload)


@pytest.mark.parametrize(("hit_rate", "tokens_per_minute", "units"), [(0, 360_000, 110), (0.5, 260_000, 80)])
def test_estimate_matches_published_azure_examples(hit_rate, tokens_per_minute, units):
    estimate = estimate_workload(AZURE_MODEL, 1000, 200, 20, hit_rate)
    assert (estimate.tokens_per_minute, estimate.units) == (tokens_per_minute, units)


@pytest.mark.parametrize(("tokens_per_unit", "output_weight"), [(3900, 1), (4800, 4)])
def test_50_units_match_databricks_3250_tokens_per_second(tokens_per_unit, output_weight):
    model = {"tokens_per_unit": tokens_per_unit, "output_weight": output_weight}
    rpm = 3250 * 60 / (3500 + 300)
    assert [estimate_workload(model, rpm * ratio, 3500, 300).units for ratio in (0.99, 1.01)] == [50, 100]


def test_exact_fit_is_not_rounded_up_by_float_error():
    assert 1.1 * 50_000 > 55_000
    assert estimate_workload({"tokens_per_unit": 1100}, 1.1, 50_000, 0).units == 50
    assert estimate_workload({"tokens_per_unit": 1100}, 1, 55_001, 0).units == 100


def test_small_workload_gets_min_units():
    assert estimate_workload({**AZURE_MODEL, "min_units": 15}, 1, 0, 0).units == 15


def test_each_term_has_exact_quote():
    estimate = estimate_workload(
        {**AZURE_MODEL, "unit_price": {3: Decimal("0.0007"), 1: Decimal("0.1")}}, 1000, 200, 20
    )
    assert [
        (quote.term_months, str(quote.unit_price), str(quote.total_price)) for quote in estimate.quotes
    ] == [
        (1, "0.10", "11.00"),
        (3, "0.0007", "0.231"),
    ]
