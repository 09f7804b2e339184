"""Reservations, and the dates and prices of their terms."""

from calendar import monthrange
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from gateway_middleware.config.schema import Model

_CENT = Decimal("0.01")


class Reservation(Struct, frozen=True, kw_only=True, gc=False):
    """A prepaid grant of model units, from `starts_at` up to but not including `expires_at`."""

    id: str
    revision: int
    """The ledger revision of the purchase, which orders reservations."""
    endpoint: str
    model: str
    workspace: str
    units: int
    term_months: int
    starts_at: datetime
    expires_at: datetime
    unit_price: Decimal
    renews: str | None = None

    def get_status(self, now: datetime) -> Literal["scheduled", "active", "expired"]:
        if now < self.starts_at:
            return "scheduled"
        return "active" if now < self.expires_at else "expired"


def to_datetime(unix_seconds: float) -> datetime:
    """Convert `unix_seconds` to UTC, rounding down so that a reservation that starts now is active."""
    time = datetime.fromtimestamp(unix_seconds, UTC)
    return time if time.timestamp() <= unix_seconds else time - timedelta(microseconds=1)


def compute_term_end(starts_at: datetime, months: int) -> datetime:
    """Add `months` to `starts_at` in UTC, clamping the day to the end of the resulting month."""
    start = starts_at.astimezone(UTC)
    year, month = divmod(start.year * 12 + start.month - 1 + months, 12)
    return start.replace(year=year, month=month + 1, day=min(start.day, monthrange(year, month + 1)[1]))


def format_time(time: datetime) -> str:
    """Format `time` as RFC 3339 in UTC, to the second."""
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def get_unit_prices(model: Model) -> dict[int, Decimal]:
    """Return the price per unit per month for each term of `model`, shortest term first."""
    return {months: _normalize_amount(price) for months, price in sorted(model.unit_price.items())}


def compute_total_price(units: int, unit_price: Decimal, term_months: int) -> Decimal:
    """Return the price of `units` for `term_months`, which does not depend on usage."""
    return _normalize_amount(units * unit_price * term_months)


def _normalize_amount(amount: Decimal) -> Decimal:
    """Return `amount` with two decimal places, or more if it needs them to stay exact."""
    rounded = amount.quantize(_CENT)
    return rounded if rounded == amount else amount.normalize()
