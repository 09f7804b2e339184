import random
from types import SimpleNamespace

from gateway_middleware.reservations.coverage import Coverage
from gateway_middleware.reservations.terms import to_datetime
from gateway_middleware.telemetry.aggregate import count_unit_minutes


def test_each_minute_counts_its_peak_units():
    rng = random.Random(1)
    for _ in range(300):
        terms = (sorted(rng.sample(range(0, 600, 10), 2)) for _ in range(rng.randrange(5)))
        coverage = Coverage(
            SimpleNamespace(
                starts_at=to_datetime(start), expires_at=to_datetime(end), units=rng.choice([50, 100])
            )
            for start, end in terms
        )
        start, end = rng.choices(range(0, 660, 60), k=2)
        peak_units = (max(map(coverage.get_units, range(at, at + 60, 10))) for at in range(start, end, 60))
        assert count_unit_minutes(coverage, start, end) == sum(peak_units)
