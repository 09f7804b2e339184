"""Reservations, which are prepaid model units for a term, and the endpoints that they cover."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta

from gateway_client.wire.base import Instant, Name, RequestBody, ResponseBody, Source, Text
from gateway_client.wire.limits import Budget

Units = Annotated[int, Meta(ge=1, le=10**9)]
TermMonths = Annotated[int, Meta(ge=1, le=120)]
Status = Literal["scheduled", "active", "expired"]


class Order(RequestBody, frozen=True, kw_only=True):
    """A purchase. With `unit_price`, it succeeds only if that is still the term's price."""

    unit_price: Decimal | None = None


class NewReservation(Order, frozen=True, kw_only=True):
    """More capacity for an endpoint. `starts_at` defaults to the current time."""

    units: Units
    term_months: TermMonths
    starts_at: Instant | None = None


class Renewal(Order, frozen=True, kw_only=True):
    """A reservation's successor. Omitted fields are copied from the reservation that it renews."""

    units: Units | None = None
    term_months: TermMonths | None = None


class Reservation(ResponseBody, frozen=True, kw_only=True):
    """A purchase, which cannot be cancelled or edited. `renews` is the id of its predecessor."""

    id: str
    endpoint: str
    model: str
    workspace: str
    units: int
    term_months: int
    starts_at: datetime
    expires_at: datetime
    status: Status
    unit_price: Decimal
    total_price: Decimal
    renews: str | None = None


class Preview(ResponseBody, frozen=True, kw_only=True):
    """The dry run of an order. With `already_bought`, the purchase made with its idempotency key."""

    endpoint: str
    model: str
    workspace: str
    units: int
    term_months: int
    starts_at: datetime
    expires_at: datetime
    unit_price: Decimal
    total_price: Decimal
    already_bought: bool


Capacity = Literal["reserved", "pay_per_token", "priority"]


class NewEndpoint(Order, frozen=True, kw_only=True):
    """A reserved endpoint and its first reservation. `workspace` defaults to the principal's."""

    name: Name
    model: Text
    units: Units
    term_months: TermMonths
    workspace: Text | None = None


class Endpoint(ResponseBody, frozen=True, kw_only=True):
    """An endpoint, without its URL or API key.

    `coverage` is the sum of its active reservations' units. `tpm` is its current capacity in weighted tokens,
    or null if that is unlimited. Only an endpoint from the config file has `qpm`, `expires_at` or a `budget`.
    """

    name: str
    capacity: Capacity
    model: str | None
    workspace: str | None
    coverage: int
    reservations: tuple[Reservation, ...]
    source: Source
    qpm: int | None = None
    tpm: int | None = None
    expires_at: datetime | None = None
    budget: Budget | None = None
