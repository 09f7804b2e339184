"""`gateway serve`, instrumented to write in-process statistics to the file named by its first argument."""

import asyncio
import json
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from gateway_middleware.admission import controller
from gateway_middleware.admission.hold import Hold
from gateway_middleware.cli import main
from gateway_middleware.gateway import Gateway

hold_counts = Counter(created=0, settled=0, settled_twice=0)
unsettled_ids = set()


class CountingHold(Hold):
    """A hold that counts its creation, and its settlement or cancellation."""

    def __post_init__(self):
        hold_counts["created"] += 1
        unsettled_ids.add(id(self))

    def settle(self, usage):
        super().settle(usage)
        self._count_settlement()

    def cancel(self):
        super().cancel()
        self._count_settlement()

    def _count_settlement(self):
        hold_counts["settled" if id(self) in unsettled_ids else "settled_twice"] += 1
        unsettled_ids.discard(id(self))


def write_statistics(path):
    """Replace the file at `path` atomically, now and every half second."""
    statistics = {"tasks": len(asyncio.all_tasks()), "blocks": sys.getallocatedblocks(), "holds": hold_counts}
    path.with_suffix(".new").write_text(json.dumps(statistics))
    path.with_suffix(".new").replace(path)
    asyncio.get_running_loop().call_later(0.5, write_statistics, path)


async def start_with_statistics(gateway, start_gateway=Gateway.start):
    """Wrap `Gateway.start`, which runs in the worker's event loop."""
    await start_gateway(gateway)
    write_statistics(statistics_path)


if __name__ == "__main__":
    statistics_path = Path(sys.argv.pop(1))
    # Unlike an assignment, `patch.object` raises if the attribute does not exist.
    with (
        mock.patch.object(controller, "Hold", CountingHold),
        mock.patch.object(Gateway, "start", start_with_statistics),
    ):
        main()
