"""Concurrent, crashing and forked workers neither lose nor duplicate a purchase."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path


def run_workers(worker_count, *arguments, barrier_count=1):
    """Run `worker_count` workers, release them together at each barrier, and return their output lines."""
    command = [sys.executable, "-m", "tests.db.worker", *arguments]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        workers = []
        for _ in range(worker_count):
            workers.append(
                stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[2], **options))
            )
            stack.callback(workers[-1].kill)
        for _ in range(barrier_count):
            assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * worker_count
            for worker in workers:
                worker.stdin.write("go\n")
        lines = [line for worker in workers for line in worker.communicate(timeout=60)[0].splitlines()]
        assert [worker.returncode for worker in workers] == [0] * worker_count
    return lines


def test_concurrent_workers_migrate_once(database):
    assert run_workers(4, "start", database.url) == ["200"] * 4
    assert len(database.execute_sql("SELECT * FROM gateway_schema")) == 1


async def test_concurrent_purchases_across_processes_do_not_exceed_max_units(managed_gateway, database):
    await managed_gateway.reserve_capacity(350)
    statuses = run_workers(4, "race", database.url, "5", barrier_count=2)
    assert sorted(statuses) == ["201"] * 3 + ["409"] * 17
    assert await managed_gateway.get_coverage() == 500
    assert len(await managed_gateway.list_items("/reservations")) == 4


async def test_purchase_is_atomic_when_killed_after_any_statement(managed_gateway, database):
    await managed_gateway.reserve_capacity()
    *before_commit, after_commit = run_workers(1, "crash", database.url)
    assert len(before_commit) >= 6
    assert set(before_commit) == {"0 0"}
    assert after_commit == "1 1"

    retry = await managed_gateway.create_reservation(headers={"idempotency-key": "order-1"})
    assert retry.status == 201
    assert [reservation["id"] for reservation in await managed_gateway.list_items("/reservations")][1:] == [
        retry.json["id"]
    ]


def test_forked_worker_polls_ledger_without_breaking_parent(database):
    assert run_workers(1, "fork", database.url) == ["200 201", "100"]


def test_gateway_without_ledger_does_not_import_sql_libraries():
    code = (
        "import sys; from gateway_middleware import GatewayMiddleware;"
        "GatewayMiddleware(None, {'services': {'chat': {}}});"
        "print(sorted({'sqlalchemy', 'alembic', 'psycopg'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
