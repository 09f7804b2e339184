"""A worker process for the tests of races and crashes: `python -m tests.db.worker TASK URL ...`.

It prints `ready` once everything is imported, and opens the ledger when it reads a line.
"""

import asyncio
import os
import signal
import sys
import threading
from itertools import count

from sqlalchemy import Engine, event

import gateway_middleware.api.app  # noqa: F401
from tests.support.clock import Clock, wait_until
from tests.support.managed_gateway import ManagedGateway, make_managed_config, parse_utc


def wait_at_barrier():
    print("ready", flush=True)
    sys.stdin.readline()


async def run_start(managed_gateway):
    print((await managed_gateway.request_api("GET", "/endpoints")).status)


async def run_race(managed_gateway, buyer_count):
    wait_at_barrier()
    for response in await asyncio.gather(
        *(managed_gateway.create_reservation() for _ in range(int(buyer_count)))
    ):
        print(response.status)


async def run_crash(managed_gateway):
    """Purchase in successive forked children, killing each one SQL statement later than the previous one."""
    for fatal_step in count(1):
        if (child_pid := os.fork()) == 0:
            threading.Thread(
                target=asyncio.run, args=[_purchase_until_killed(managed_gateway, fatal_step)]
            ).start()
            threading.Event().wait(30)
            os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert status == -signal.SIGKILL, status
        purchase_count = len(await managed_gateway.list_items("/reservations")) - 1
        print(purchase_count, len(await managed_gateway.list_items("/audit?action=reservation.create")) - 1)
        if purchase_count:
            return


async def _purchase_until_killed(managed_gateway, fatal_step):
    step_counter = count(1)

    def kill_at_fatal_step(*_):
        if threading.current_thread().name != "gateway-ledger" and next(step_counter) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    event.listen(Engine, "after_cursor_execute", kill_at_fatal_step)
    event.listen(Engine, "commit", kill_at_fatal_step)
    await managed_gateway.create_reservation(headers={"idempotency-key": "order-1"})
    os.kill(os.getpid(), signal.SIGKILL)  # after the commit, and before the client gets the response


async def run_fork(managed_gateway):
    """As under `gunicorn --preload`: an idle child must see the parent's purchases after the fork."""
    snapshot_at_fork = managed_gateway.app.gateway.snapshot
    if (child_pid := os.fork()) == 0:

        async def send_requests():
            await wait_until(lambda: managed_gateway.app.gateway.snapshot is not snapshot_at_fork)
            print(
                (await managed_gateway.chat()).status,
                (await managed_gateway.create_reservation()).status,
                flush=True,
            )

        thread = threading.Thread(target=asyncio.run, args=[send_requests()])
        thread.start()
        thread.join()
        os._exit(0)
    await managed_gateway.reserve_capacity()
    os.waitpid(child_pid, 0)
    print(await managed_gateway.get_coverage())


if __name__ == "__main__":
    task, url, *arguments = sys.argv[1:]
    wait_at_barrier()
    managed_gateway = ManagedGateway(make_managed_config(url), clock=Clock(parse_utc("2027-01-15T09:00:00")))
    asyncio.run(globals()[f"run_{task}"](managed_gateway, *arguments))
