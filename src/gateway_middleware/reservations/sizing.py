"""Sizing: from a workload to the model units that serve it."""

from math import ceil

from gateway_client.wire.models import Estimate, Quote, Workload
from gateway_middleware.config.schema import Model
from gateway_middleware.pricing import Weights
from gateway_middleware.reservations.terms import compute_total_price, get_unit_prices


def estimate_units(model: Model, workload: Workload) -> Estimate:
    """Return the smallest valid unit count of `model` that serves `workload`, with a quote for each term."""
    tokens_per_request = Weights(model.output_weight, model.cached_weight).compute_weighted_sum(
        workload.input_tokens, workload.input_tokens * workload.cache_hit_rate, workload.output_tokens
    )
    # Rounding first keeps a floating-point error from adding a whole `unit_step`.
    tokens_per_minute = ceil(round(workload.requests_per_minute * tokens_per_request, 4))
    step_count = -(-tokens_per_minute // (model.tokens_per_unit * model.unit_step))
    units = max(step_count * model.unit_step, model.effective_min_units)
    quotes = tuple(
        Quote(term_months=months, unit_price=price, total_price=compute_total_price(units, price, months))
        for months, price in get_unit_prices(model).items()
    )
    return Estimate(units=units, tokens_per_minute=tokens_per_minute, quotes=quotes)
