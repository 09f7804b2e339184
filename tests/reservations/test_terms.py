"""Term dates and coverage."""

import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from gateway_middleware.reservations.coverage import Coverage
from gateway_middleware.reservations.terms import Reservation, compute_term_end, to_datetime


@pytest.mark.parametrize(
    ("start", "months", "end"),
    [
        ("2027-01-31T10:00Z", 1, "2027-02-28T10:00Z"),
        ("2028-01-31T10:00Z", 1, "2028-02-29T10:00Z"),
        ("2027-01-31T10:00Z", 3, "2027-04-30T10:00Z"),
        ("2027-11-30T23:59Z", 1, "2027-12-30T23:59Z"),
        ("2027-11-30T23:59Z", 3, "2028-02-29T23:59Z"),
        ("2027-03-01T01:00+05:00", 1, "2027-03-28T20:00Z"),
    ],
)
def test_term_end_adds_calendar_months_in_utc(start, months, end):
    assert compute_term_end(datetime.fromisoformat(start), months) == datetime.fromisoformat(end)


def test_to_datetime_never_rounds_up():
    rng = random.Random(1)
    for now in (rng.uniform(1e9, 2e9) for _ in range(1000)):
        assert now - 2e-6 < to_datetime(now).timestamp() <= now


def test_coverage_equals_sum_of_active_reservations():
    rng = random.Random(2)
    days = [datetime(2027, 1, 1, tzinfo=UTC) + timedelta(days=offset) for offset in range(200)]
    common_fields = {
        "id": "",
        "revision": 0,
        "endpoint": "",
        "model": "",
        "workspace": "",
        "unit_price": Decimal(1),
    }
    for _ in range(20):
        reservations = [
            Reservation(
                units=rng.choice([50, 100]),
                term_months=months,
                starts_at=start,
                expires_at=compute_term_end(start, months),
                **common_fields,
            )
            for start, months in zip(rng.choices(days[:90], k=15), rng.choices([1, 3], k=15), strict=True)
        ]
        expected_units = [
            sum(reservation.units for reservation in reservations if reservation.get_status(day) == "active")
            for day in days
        ]
        coverage = Coverage(reservations)
        assert [coverage.get_units(day.timestamp()) for day in days] == expected_units
        for start_index, end_index in (sorted(rng.sample(range(200), 2)) for _ in range(20)):
            assert coverage.get_peak_units(days[start_index].timestamp(), days[end_index].timestamp()) == max(
                expected_units[start_index:end_index]
            )
