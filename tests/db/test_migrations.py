"""Schema migrations, and ledgers written by other versions."""

import asyncio
import shutil
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gateway_middleware import ConfigError
from gateway_middleware.db.tables import VERSION_TABLE, metadata
from tests.support.managed_gateway import ManagedGateway, get_status_and_code, make_managed_config, parse_utc


async def test_migrations_match_table_definitions(managed_gateway):
    with managed_gateway.app.gateway.ledger.database.transaction(write=False) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []


async def test_ledger_from_later_version_is_rejected(managed_gateway, open_managed_gateway, database):
    database.execute_sql("UPDATE gateway_schema SET version_num = '9999'")
    with pytest.raises(ConfigError, match="later version"):
        await asyncio.to_thread(open_managed_gateway)


async def test_ledger_can_share_database_with_app_that_uses_alembic(open_managed_gateway, database, tmp_path):
    (tmp_path / "ledger").mkdir()
    database.execute_sql("CREATE TABLE alembic_version AS SELECT 'the-apps' AS version_num")
    database.execute_sql("CREATE TABLE reservations (guest TEXT)")
    await open_managed_gateway().reserve_capacity()
    assert database.execute_sql("SELECT * FROM alembic_version") == [("the-apps",)]


async def test_ledger_written_by_version_0_1_loads_completely(tmp_path, clock):
    shutil.copy(Path(__file__).with_name("written-by-0.1.db"), tmp_path / "ledger.db")
    clock.now = parse_utc("2027-03-01T00:00:00")
    managed_gateway = ManagedGateway(
        make_managed_config(None, top_level={"storage": {"dir": str(tmp_path)}}), clock=clock
    )

    reservations = await managed_gateway.list_items("/reservations")
    assert [
        (
            reservation["endpoint"],
            reservation["units"],
            reservation["expires_at"],
            reservation["status"],
            reservation["total_price"],
        )
        for reservation in reservations
    ] == [
        ("research-llama", 50, "2027-04-15T09:00:00Z", "active", "7650.00"),
        ("research-llama", 100, "2027-02-15T09:00:00Z", "expired", "6000.00"),
        ("research-llama", 50, "2027-07-15T09:00:00Z", "scheduled", "7650.00"),
        ("sales-llama", 50, "2027-02-15T09:00:00Z", "expired", "3000.00"),
    ]
    assert reservations[2]["renews"] == reservations[0]["id"]
    assert get_status_and_code(await managed_gateway.request_api("GET", "/endpoints/sales-llama")) == (
        404,
        "not_found",
    )
    assert (await managed_gateway.chat()).endpoint == "research-llama"
    assert await managed_gateway.count_admitted(5, "bob") == 2
    assert (await managed_gateway.request("/ask", principal="bob")).status == 403
    assert len(await managed_gateway.list_items("/audit")) == 9

    retry = await managed_gateway.create_reservation(100, headers={"idempotency-key": "order-1"})
    assert retry.json["id"] == reservations[1]["id"]
    assert (await managed_gateway.create_reservation()).status == 201
    assert await managed_gateway.get_coverage() == 100
    await managed_gateway.app.gateway.close()
