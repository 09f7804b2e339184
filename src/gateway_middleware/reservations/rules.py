"""Validation of reservation requests. Each rule raises a `GatewayError` that names the field and the fix."""

from datetime import datetime
from decimal import Decimal

from gateway_client.wire.errors import Code
from gateway_middleware.config.schema import Model
from gateway_middleware.errors import build_api_error
from gateway_middleware.reservations.coverage import ReservationIndex
from gateway_middleware.reservations.terms import Reservation, compute_term_end, format_time, get_unit_prices

_MAX_START_YEARS = 10


def validate_units(model: Model, units: int) -> None:
    """Require `units` to be a multiple of the model's `unit_step`, and at least its `min_units`."""
    step, min_units = model.unit_step, model.effective_min_units
    if units < min_units or units % step:
        rounded_down = units // step * step
        fix = f"{rounded_down} or {rounded_down + step}" if rounded_down >= min_units else min_units
        message = f"units: must be a multiple of {step} from {min_units}, not {units}. Ask for {fix}."
        raise build_api_error(Code.INVALID_UNITS, message, "units")


def validate_term(model: Model, term_months: int) -> None:
    """Require `term_months` to have a price in the model's `unit_price`."""
    if term_months not in model.unit_price:
        terms = " or ".join(map(str, sorted(model.unit_price)))
        message = f"term_months: there is no {term_months}-month term. Use {terms}."
        raise build_api_error(Code.UNKNOWN_TERM, message, "term_months")


def validate_price(model: Model, term_months: int, expected_price: Decimal | None) -> None:
    """Require `expected_price`, if given, to equal the current unit price for `term_months`."""
    if expected_price is None:
        return
    if not expected_price.is_finite():
        message = 'unit_price: expected an amount such as "60.00".'
        raise build_api_error(Code.INVALID_VALUE, message, "unit_price")
    if expected_price != (price := get_unit_prices(model)[term_months]):
        message = (
            f"unit_price: the {term_months}-month term now costs {price} per unit per month, "
            f"not {str(expected_price)[:40]}. Nothing was purchased. Order again at the new price."
        )
        raise build_api_error(Code.PRICE_CHANGED, message, "unit_price")


def validate_start(starts_at: datetime, now: datetime) -> None:
    """Require `starts_at` to be `now` or later. The upper bound catches typos, as a purchase is final."""
    if starts_at < now:
        message = f"starts_at: is in the past, since it is now {format_time(now)}. Omit it to start now."
        raise build_api_error(Code.START_IN_PAST, message, "starts_at")
    if starts_at > compute_term_end(now, 12 * _MAX_START_YEARS):
        message = f"starts_at: is more than {_MAX_START_YEARS} years away. Choose an earlier time."
        raise build_api_error(Code.INVALID_VALUE, message, "starts_at")


def count_free_units(
    model: Model, existing: ReservationIndex, start: datetime, term_months: int
) -> int | None:
    """Return the units that are unreserved for `term_months` from `start`, or None without `max_units`."""
    if model.max_units is None:
        return None
    end = compute_term_end(start, term_months)
    return max(model.max_units - existing.coverage.get_peak_units(start.timestamp(), end.timestamp()), 0)


def validate_availability(model: Model, existing: ReservationIndex, requested: Reservation) -> None:
    """Require `existing` plus `requested` to stay within the model's `max_units` throughout the term."""
    free_units = count_free_units(model, existing, requested.starts_at, requested.term_months)
    if free_units is not None and requested.units > free_units:
        message = (
            f"Only {free_units:,} of the {model.max_units:,} units of {requested.model!r} are available from "
            f"{format_time(requested.starts_at)} to {format_time(requested.expires_at)}, "
            f"and {requested.units:,} were requested. Ask for fewer, a shorter term or a later start."
        )
        raise build_api_error(Code.SOLD_OUT, message, "units")
