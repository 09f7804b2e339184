"""A manually advanced clock, and polling for a condition."""

import asyncio
import inspect
from datetime import UTC, datetime


class Clock:
    """A value for `clock=` that changes only through `advance` or by assignment to `now`."""

    def __init__(self, now=1_800_000_000.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds

    def get_datetime_after(self, seconds):
        """Return the UTC datetime `seconds` after `now`."""
        return datetime.fromtimestamp(self.now + seconds, UTC)


async def wait_until(condition, *, timeout=5):
    """Poll `condition()`, sync or async, until it is true. Raise `TimeoutError` after `timeout` seconds."""
    async with asyncio.timeout(timeout):
        poll_count = 0
        while not (await result if inspect.isawaitable(result := condition()) else result):
            poll_count += 1
            await asyncio.sleep(0 if poll_count < 20 else 0.005)
