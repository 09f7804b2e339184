"""Converting token usage to weighted tokens and to money."""

from decimal import Context, Decimal, localcontext
from math import ceil

from msgspec import Struct

from gateway_middleware.config.schema import Price

UNITS_PER_CURRENCY = 10**7
"""Budget counters hold money as fixed-point integers. A request's cost is rounded up to one such unit."""

_TOKENS_PER_PRICE = 10**6
_EXACT_CONTEXT = Context(prec=200)
"""Precise enough that no cost is ever rounded."""


class Weights(Struct, frozen=True, cache_hash=True):
    """The weight of each kind of token. Sizing, the planner and admission all use this one formula."""

    output: float = 1
    cached: float = 1
    uncached: float = 1

    def compute_weighted_sum(self, input_tokens: float, cached_tokens: float, output_tokens: float) -> float:
        """Return the weighted sum. `cached_tokens` is part of `input_tokens`."""
        uncached_tokens = input_tokens - cached_tokens
        return uncached_tokens * self.uncached + cached_tokens * self.cached + output_tokens * self.output

    def compute_weighted_tokens(self, input_tokens: int, cached_tokens: int, output_tokens: int) -> int:
        """Return the weighted sum rounded up, ignoring floating-point error."""
        return ceil(self.compute_weighted_sum(input_tokens, cached_tokens, output_tokens) - 1e-6)


def compute_cost_weights(price: Price) -> Weights:
    """Return the weights that convert tokens at `price` to a budget's fixed-point units."""
    scale = Decimal(UNITS_PER_CURRENCY) / _TOKENS_PER_PRICE
    uncached, cached, output = (float(amount * scale) for amount in _get_token_prices(price))
    return Weights(output, cached, uncached)


def to_currency(units: int) -> Decimal:
    """Convert a budget's fixed-point `units` to the prices' currency."""
    return Decimal(units) / UNITS_PER_CURRENCY


def build_price_key(price: Price) -> str:
    """Return `price` as usage rows store it: the input, cached and output prices, separated by spaces."""
    return " ".join(map(str, _get_token_prices(price)))


def parse_price_key(price_key: str) -> list[Decimal]:
    """Return the three prices in `price_key`, or none if it is empty because the tokens are free."""
    return [Decimal(amount) for amount in price_key.split()]


def compute_cost(price_key: str, input_tokens: int, cached_tokens: int, output_tokens: int) -> Decimal:
    """Return the exact cost of these tokens at `price_key`."""
    counts = input_tokens - cached_tokens, cached_tokens, output_tokens
    with localcontext(_EXACT_CONTEXT):
        costs = (price * count for price, count in zip(parse_price_key(price_key), counts, strict=False))
        return sum(costs, Decimal()) / _TOKENS_PER_PRICE


def sum_costs(*costs: Decimal) -> Decimal:
    """Return the exact sum of `costs`, with at least two decimals."""
    with localcontext(_EXACT_CONTEXT):
        total = sum(costs, Decimal())
        return rounded if (rounded := round(total, 2)) == total else total.normalize()


def _get_token_prices(price: Price) -> tuple[Decimal, Decimal, Decimal]:
    return price.input, price.input if price.cached is None else price.cached, price.output
