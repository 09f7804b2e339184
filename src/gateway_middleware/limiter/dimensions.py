"""Metrics: what a counter's amount measures. Every counter also counts requests.

To add a limit dimension, define its `Metric` here, and build its counters under their own keys in
`admission/limit_policy.py`. Holds, settlement, windows and stores then need no change. docs/architecture.md
lists the config keys, headers and wire types that expose it.
"""

from typing import Literal

from msgspec import Struct

from gateway_middleware.pricing import Weights
from gateway_middleware.usage import Usage

Dimension = Literal["requests", "tokens", "spend"]


class Metric(Struct, frozen=True, cache_hash=True):
    """A dimension, and the weights that convert tokens to an amount in it."""

    dimension: Dimension
    weights: Weights = Weights()

    def measure(self, usage: Usage) -> int:
        """Return the amount that `usage` consumes."""
        return self.weights.compute_weighted_tokens(usage.input, usage.cached, usage.output)


TOKENS = Metric("tokens")
"""Input plus output tokens. An endpoint's capacity uses this dimension with the endpoint's own weights."""

SPEND = Metric("spend")
"""Money, in `UNITS_PER_CURRENCY`. A charge to a budget uses this dimension with an endpoint's prices."""
