"""Usage and cost."""

import os
from decimal import Decimal

import pytest

from gateway_middleware import Principal
from tests.support.clock import wait_until
from tests.support.managed_gateway import MANAGER, get_status_and_code, parse_utc
from tests.support.traffic import DAY, ROUTE, SHARED, get_csv_rows, record_event, select_fields, send_usage

TOTAL_FIELDS = "requests", "input_tokens", "cached_tokens", "output_tokens", "cost"


async def test_usage_totals_are_consistent_across_dimensions(priced_gateway, clock):
    await priced_gateway.reserve_capacity()
    await send_usage(priced_gateway, 1000, 1000)
    await send_usage(priced_gateway, 1000, 100, cached=400, principal="bob")
    clock.advance(DAY)
    await send_usage(priced_gateway, 3, 1, principal="carol")
    free, bob, carol = (1, 1000, 0, 1000, "0.00"), (1, 1000, 400, 100, "0.00047"), (1, 3, 0, 1, "0.000003")
    research = 2, 2000, 400, 1100, "0.00047"
    for by, expected in {
        "principal": {"alice": free, "bob": bob, "carol": carol},
        "workspace": {"research": research, "sales": carol},
        "day": {"2027-01-15": research, "2027-01-16": carol},
        "endpoint": {"research-llama": free, "shared": (2, 1003, 400, 101, "0.000473")},
        "service": {"chat": (3, 2003, 400, 1101, "0.000473")},
    }.items():
        assert {
            row[by]: select_fields(row, *TOTAL_FIELDS)
            for row in await priced_gateway.list_items(f"/usage?by={by}")
        } == expected
    rows = await priced_gateway.list_items("/usage?by=principal&by=day&endpoint=shared&workspace=research")
    assert [select_fields(row, "day", "principal", "service") for row in rows] == [
        ("2027-01-15", "bob", None)
    ]


async def test_period_combines_whole_months_and_edge_days(priced_gateway, clock):
    for tokens, day in enumerate(["01-30", "01-31", "02-01", "02-28", "03-01", "03-02"]):
        clock.now = parse_utc(f"2027-{day}T23:59:59")
        await send_usage(priced_gateway, 10**tokens, 0)
    for by in "principal", "workspace":
        for period, tokens in {
            "": 110_000,
            "month=2027-02": 1100,
            "start=2027-01-31&end=2027-03-02": 11_110,
            "start=2000-01-01": 111_111,
            "end=2027-01-31": 1,
        }.items():
            assert (await priced_gateway.list_items(f"/usage?by={by}&{period}"))[0]["input_tokens"] == tokens


async def test_cost_is_exact_at_historical_prices(open_managed_gateway):
    prices = "0.1234567890123456789", "0.3"
    for price in prices:
        managed_gateway = open_managed_gateway(
            route=["shared"], endpoints={"shared": {"price": {"input": price}}}
        )
        for principal in "alice", "bob", "carol":
            await send_usage(managed_gateway, 9_999_999_999, 0, principal=principal)
        await managed_gateway.app.gateway.close()
    exact = 9_999_999_999 * 4_234_567_890_123_456_789
    rows, cursor = [], ""
    for _ in range(3):
        page = await managed_gateway.request_json("GET", f"/usage?limit=1&cursor={cursor}")
        rows, cursor = rows + page["items"], page["next"]
    assert cursor is None
    assert [(row["principal"], Decimal(row["cost"])) for row in rows] == [
        (principal, Decimal(f"{exact}E-25")) for principal in ("alice", "bob", "carol")
    ]


async def test_price_edit_does_not_reprice_buffered_usage(open_managed_gateway, database, tmp_path):
    config_path = tmp_path / "gateway.toml"
    text = f"""admins = ["erin"]
        keys = {{ erin.key = "erin-key", alice.key = "alice-key" }}
        storage.ledger = "{database.url}"
        services.chat.route = ["shared"]
        endpoints.shared.price.input = """
    config_path.write_text(text + "1")
    managed_gateway = open_managed_gateway(config=config_path)
    before = managed_gateway.app.gateway.snapshot
    event_count = 7
    for _ in range(event_count):
        record_event(managed_gateway)
    config_path.write_text(text + "1000")
    os.utime(config_path, (0, 1))  # old enough to be reloaded before the events are written
    await wait_until(lambda: managed_gateway.app.gateway.get_snapshot() is not before)
    record_event(managed_gateway)
    assert (
        Decimal((await managed_gateway.list_items("/usage"))[0]["cost"])
        == Decimal(10 * event_count + 10_000) / 10**6
    )


async def test_only_managers_see_usage_of_other_principals(open_managed_gateway):
    managed_gateway = open_managed_gateway(route=ROUTE, endpoints=SHARED)
    await managed_gateway.request_json("POST", "/services", {"name": "ask", "paths": ["/ask"]})
    await send_usage(managed_gateway, 1, 0)
    await send_usage(managed_gateway, 20, 0, principal="bob")
    record_event(managed_gateway, Principal("alice", ["research"], "service_principal"))
    await managed_gateway.request("/ask", principal="carol")

    async def list_input_tokens(principal, query=""):
        return [
            row["input_tokens"]
            for row in await managed_gateway.list_items(f"/usage?{query}", principal=principal)
        ]

    for by in "principal", "workspace", "service", "endpoint", "day":
        assert await list_input_tokens("alice", f"by={by}") == [1]
    assert len(await get_csv_rows(managed_gateway, "/usage.csv", principal="alice")) == 1
    assert get_status_and_code(
        await managed_gateway.request_api("GET", "/usage?principal=bob", principal="alice")
    ) == (
        403,
        "permission_denied",
    )
    assert await list_input_tokens(MANAGER) == [10, 1, 20]
    assert await list_input_tokens(MANAGER, "by=service") == [31]
    assert (
        await list_input_tokens(MANAGER, "service=ask")
        == await list_input_tokens(MANAGER, "principal=carol")
        == []
    )
    assert await list_input_tokens("erin", "by=service") == [2, 31]


async def test_csv_escapes_names_that_look_like_formulas(priced_gateway):
    formulas, plain_names = (
        ["=1+1", "+1", "-1", "@A1", " =1", "\N{FULLWIDTH PLUS SIGN}1"],
        ["<script>", 'a,"b";=1', "é😀"],
    )
    for name in formulas + plain_names:
        record_event(priced_gateway, name)
    rows = await get_csv_rows(priced_gateway, "/usage.csv")
    assert {row["principal"] for row in rows} == {*(f"'{name}" for name in formulas), *plain_names}
    assert select_fields(rows[0], *TOTAL_FIELDS) == ("1", "10", "0", "5", "0.0000125")
    assert {row["principal"] for row in await priced_gateway.list_items("/usage")} == {
        *formulas,
        *plain_names,
    }


async def test_name_that_database_rejects_loses_no_usage(priced_gateway):
    names = ["nul\0", "lone\ud800", "\t=1", "長" * 5000, "長" * 5001, "alice"]
    for name in names:
        record_event(priced_gateway, Principal(name, [name]), shadow_levels=["user"])
    for path in "/usage", "/services/chat/callers", "/services/chat/shadow-hits":
        assert [row["requests"] for row in await priced_gateway.list_items(path)] == [1] * len(names)


@pytest.mark.parametrize(
    "query",
    [
        *(
            "month=2027-13",
            "month=0001-01",
            "month=2027-01&start=2027-01-01",
            "start=2027-01-02&end=2027-01-02",
        ),
        *("end=9999-12-31", "by=colour", "cursor=IltdIg", "cursor=x", "principal=%00"),
    ],
)
async def test_invalid_query_is_rejected(managed_gateway, query):
    assert get_status_and_code(await managed_gateway.request_api("GET", f"/usage?{query}")) == (
        422,
        "invalid_value",
    )
