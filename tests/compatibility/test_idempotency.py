"""Idempotency records that version 0.1.0 stored for every write operation. See `generate.py`."""

import pytest

from tests.compatibility.comparison import assert_compatible
from tests.compatibility.scenario import (
    FIXTURE_DIRECTORY,
    load_fixture,
    read_paths,
    restore_sqlite,
    run_gateway,
    send_write,
)
from tests.support.databases import open_database

TABLES = ["endpoints", "reservations", "services", "limits", "audit", "answers"]


@pytest.fixture(params=["sqlite", "postgresql"])
def dialect(request):
    return request.param


@pytest.fixture
def database(dialect, tmp_path, pytestconfig):
    database = open_database(dialect, tmp_path, pytestconfig)
    if dialect == "sqlite":
        restore_sqlite("ledger.sql", database.file)
    else:
        database.execute_sql((FIXTURE_DIRECTORY / "ledger-postgresql.sql").read_text())
    return database


def read_tables(database):
    return {table: set(database.execute_sql(f"SELECT * FROM gateway_{table}")) for table in TABLES}


async def test_repeated_writes_return_the_first_response_and_change_nothing(dialect, database, tmp_path):
    recorded = load_fixture(f"writes-{dialect}.json")
    writes = recorded["writes"]
    async with run_gateway({"dir": str(tmp_path), "ledger": database.url}) as gateway:
        rows_before = read_tables(database)
        assert len(rows_before["answers"]) == len(writes)

        responses = {label: await send_write(gateway, write["request"]) for label, write in writes.items()}

        assert_compatible(responses, {label: write["response"] for label, write in writes.items()})
        assert read_tables(database) == rows_before
        assert_compatible(await read_paths(gateway, recorded["reads"]), recorded["reads"])


async def test_stored_purchase_key_matches_only_the_same_order(dialect, database, tmp_path):
    purchase = load_fixture(f"writes-{dialect}.json")["writes"]["buy"]
    request = purchase["request"]
    async with run_gateway({"dir": str(tmp_path), "ledger": database.url}) as gateway:
        preview = await send_write(gateway, {**request, "path": f"{request['path']}/preview"})
        repriced = await send_write(gateway, {**request, "body": {**request["body"], "unit_price": "1"}})
        resized = await send_write(gateway, {**request, "body": {**request["body"], "units": 50}})

    assert preview["body"]["already_bought"] is True
    assert_compatible(repriced, purchase["response"])
    assert (resized["status"], resized["body"]["error"]["code"]) == (422, "idempotency_key_reused")
