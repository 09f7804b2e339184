"""Chargeback statements."""

from decimal import Decimal

import pytest

from tests.support.managed_gateway import LLAMA, MANAGER, get_status_and_code, parse_utc
from tests.support.traffic import ROUTE, SHARED, get_csv_rows, select_fields, send_usage


async def get_statement(managed_gateway, period="", **options):
    (statement,) = await managed_gateway.list_items(f"/statements?workspace=research&{period}", **options)
    return statement


async def test_statement_includes_reservations_overflow_and_utilization(priced_gateway, clock):
    clock.now = parse_utc("2027-01-22T00:00:00")
    await priced_gateway.reserve_capacity(50)
    await send_usage(priced_gateway, 1000, 1000)
    await send_usage(priced_gateway, 2_000_000, 1_000_000, cached=1_000_000)
    await priced_gateway.request(
        "/v1/chat/completions", {"messages": []}, headers={"x-gateway-capacity": "shared"}
    )
    await send_usage(priced_gateway, 7, 7, principal="carol")
    clock.advance(3 * 60)

    statement = await get_statement(priced_gateway)
    assert select_fields(statement, "start", "end") == ("2027-01-01", "2027-02-01")
    assert [select_fields(line, "total_price", "cost") for line in statement["reservations"]] == [
        ("3000.00", "967.74")
    ]
    assert [
        select_fields(line, "endpoint", "overflow", "output_price", "cost") for line in statement["usage"]
    ] == [
        ("research-llama", False, None, "0.00"),
        ("shared", False, "1.50", "0.000013"),
        ("shared", True, "1.50", "2.05"),
    ]
    assert statement["coverage"] == [{"endpoint": "research-llama", "model": "llama-4", "used": 0.25}]
    costs = select_fields(statement, "reserved_cost", "overflow_cost", "direct_cost", "total")
    assert costs == ("967.74", "2.05", "0.000013", "969.790013")

    lines = await get_csv_rows(priced_gateway, "/statements.csv?workspace=research")
    assert [line["line"] for line in lines] == ["reservation", "unpriced", "direct", "overflow", "coverage"]
    assert sum(Decimal(line["cost"] or 0) for line in lines) == Decimal(statement["total"])
    assert lines[-1]["coverage_used"] == "0.25"


@pytest.mark.parametrize("price", ["51.00", "0.333331"])
async def test_monthly_costs_of_term_sum_to_its_price(open_managed_gateway, clock, price):
    managed_gateway = open_managed_gateway(llama={"unit_price": {"3": price}})
    clock.advance(0.123456)
    reservation = await managed_gateway.reserve_capacity(50, 3)
    costs = [
        Decimal((await get_statement(managed_gateway, f"month=2027-0{month}"))["total"])
        for month in range(1, 6)
    ]
    assert sum(costs) == Decimal(reservation["total_price"])
    assert [cost > 0 for cost in costs] == [True, True, True, True, False]


async def test_deleted_endpoint_remains_on_statement(priced_gateway, clock):
    await priced_gateway.reserve_capacity()
    await send_usage(priced_gateway, 1000, 1000)
    before = await get_statement(priced_gateway, "month=2027-01")
    clock.now = parse_utc("2027-06-01T00:00:00")
    await priced_gateway.request_json("DELETE", "/endpoints/research-llama")
    after = await get_statement(priced_gateway, "month=2027-01")
    assert select_fields(after, "reservations", "usage", "total") == select_fields(
        before, "reservations", "usage", "total"
    )
    assert after["coverage"][0]["used"] == pytest.approx(1 / ((16 * 24 + 15) * 60))


async def test_principal_sees_statement_of_its_workspace(priced_gateway):
    await priced_gateway.reserve_capacity()
    for principal, workspaces in {
        "erin": ["default", "research", "sales"],
        MANAGER: ["default", "research"],
        "carol": ["sales"],
    }.items():
        assert [
            row["workspace"] for row in await priced_gateway.list_items("/statements", principal=principal)
        ] == workspaces
    for path in "/statements", "/statements.csv":
        assert get_status_and_code(
            await priced_gateway.request_api("GET", f"{path}?workspace=research", principal="carol")
        ) == (
            404,
            "not_found",
        )
    assert await get_csv_rows(priced_gateway, "/statements.csv", principal="carol") == []


async def test_manager_sees_only_managed_lines_of_other_workspace(open_managed_gateway):
    models = {"llama-4": LLAMA, "secret": {**LLAMA, "manage": []}}
    managed_gateway = open_managed_gateway(route=ROUTE, endpoints=SHARED, top_level={"models": models})
    await managed_gateway.reserve_capacity()
    await send_usage(managed_gateway, 5000, 0)
    await send_usage(managed_gateway, 2_000_000, 0)
    manager_statement = await get_statement(managed_gateway, principal=MANAGER)
    assert (manager_statement, manager_statement["partial"]) == (await get_statement(managed_gateway), False)

    order = {"name": "hidden", "model": "secret", "units": 50, "term_months": 1, "workspace": "research"}
    await managed_gateway.request_json("POST", "/endpoints", order)
    await managed_gateway.request_json("POST", "/services", {"name": "ask", "paths": ["/ask"]})
    await managed_gateway.request("/ask")
    assert await get_statement(managed_gateway, principal=MANAGER) == {**manager_statement, "partial": True}
    lines = await get_csv_rows(managed_gateway, "/statements.csv", principal=MANAGER)
    assert {select_fields(line, "endpoint", "partial") for line in lines} == {
        ("research-llama", "True"),
        ("shared", "True"),
    }
    full_statement = await get_statement(managed_gateway, principal="alice")
    assert (len(full_statement["reservations"]), len(full_statement["usage"]), full_statement["partial"]) == (
        2,
        3,
        False,
    )


async def test_repeated_statement_query_reflects_new_purchase_and_period(priced_gateway):
    await priced_gateway.reserve_capacity(50)
    costs = []
    for units in (None, 100):
        if units:
            await priced_gateway.create_reservation(units)
        for month in ("2027-01", "2027-02", "2027-01"):
            [statement] = await priced_gateway.list_items(f"/statements?workspace=research&month={month}")
            costs.append(statement["reserved_cost"])
    assert costs == ["1608.87", "1391.13", "1608.87", "4826.61", "4173.39", "4826.61"]
