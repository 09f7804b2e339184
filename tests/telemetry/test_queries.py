"""Any query string gets a result or a client error."""

import random
from base64 import urlsafe_b64encode
from urllib.parse import urlencode

from tests.support.managed_gateway import ADMIN, MANAGER
from tests.support.traffic import record_event

TEXT = ["", " ", "alice", "research", "chat", "shared", "'; --", "%", "\0", "é😀", "x" * 256, "x" * 5000]
NUMBERS = ["", "0", "1", "-1", "35", "1.5", "1e3", "nan", str(2**31), str(2**64)]
DAYS = ["", "0001-01-01", "1971-01-01", "2027-01-15", "2027-02-30", "2028-01-01", "9000-01-01", "9999-12-31"]
TIMES = [f"{day}T00:00:00{zone}" for day in DAYS for zone in ("Z", "+23:59", "-23:59")] + NUMBERS
POSITIONS = [str(2**31), str(2**62), "-1", '"\\u0000"', '"[1]"', f'"[{2**62}]"', '"[\\"a\\",\\"\\"]"', "{}"]
PAGING = {
    "limit": NUMBERS,
    "cursor": TEXT + [urlsafe_b64encode(position.encode()).decode() for position in POSITIONS],
}
PERIOD = {"start": TIMES, "end": TIMES, "step": ["minute", "hour", "day", ""]}
DATE_RANGE = {"start": DAYS, "end": DAYS, "month": [day[:7] for day in DAYS], "workspace": TEXT, **PAGING}
USAGE = {"by": ["day", "principal", "endpoint", ""], "principal": TEXT, "service": TEXT, **DATE_RANGE}
QUERIES = {
    "/services/chat/metrics": PERIOD,
    "/endpoints/research-llama/metrics": PERIOD,
    "/endpoints/shared/load": PERIOD,
    "/services/chat/callers": {"minutes": NUMBERS, **PAGING},
    "/services/chat/shadow-hits": {"days": NUMBERS, **PAGING},
    "/usage": USAGE,
    "/usage.csv": USAGE,
    "/statements": DATE_RANGE,
    "/statements.csv": DATE_RANGE,
}


async def test_no_query_causes_server_error(priced_gateway):
    await priced_gateway.reserve_capacity()
    record_event(priced_gateway, shadow_levels=["user"])
    rng, failures = random.Random(6), []
    for path, values in QUERIES.items():
        parameters = [(key, value) for key in values for value in values[key]]
        for query in [[parameter] for parameter in parameters] + [
            rng.sample(parameters, 2) for _ in range(10)
        ]:
            principal = rng.choice([ADMIN, MANAGER, "alice"])
            response = await priced_gateway.request_api(
                "GET", f"{path}?{urlencode(query)}", principal=principal
            )
            if response.status not in (200, 403, 404, 422):
                failures.append((path, query, response.status))
    assert failures == []
