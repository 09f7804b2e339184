"""The models that can be reserved, and capacity estimates for a workload."""

from decimal import Decimal
from typing import Annotated

from msgspec import Meta

from gateway_client.wire.base import RequestBody, ResponseBody

_Tokens = Annotated[float, Meta(ge=0, le=10**8)]


class Term(ResponseBody, frozen=True, kw_only=True):
    """An available reservation length. `unit_price` is per unit per month."""

    term_months: int
    unit_price: Decimal


class Model(ResponseBody, frozen=True, kw_only=True):
    """A model that can be reserved. `max_units` and `free_units` are null if units are unlimited."""

    name: str
    tokens_per_unit: int
    output_weight: float
    cached_weight: float
    unit_step: int
    min_units: int
    max_units: int | None
    free_units: int | None
    terms: tuple[Term, ...]


class Workload(RequestBody, frozen=True, kw_only=True):
    """Traffic to estimate. Tokens are means per request. `cache_hit_rate` is the cached input fraction."""

    requests_per_minute: Annotated[float, Meta(gt=0, le=10**8)]
    input_tokens: _Tokens
    output_tokens: _Tokens
    cache_hit_rate: Annotated[float, Meta(ge=0, le=1)] = 0.0


class Quote(ResponseBody, frozen=True, kw_only=True):
    """The price of an estimate's units for one term."""

    term_months: int
    unit_price: Decimal
    total_price: Decimal


class Estimate(ResponseBody, frozen=True, kw_only=True):
    """The units for a workload, rounded up to `unit_step`. `tokens_per_minute` is its weighted demand."""

    units: int
    tokens_per_minute: int
    quotes: tuple[Quote, ...]
