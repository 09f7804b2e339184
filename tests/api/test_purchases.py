"""The rules for purchasing, renewing and deleting reservations and endpoints."""

import asyncio

import pytest

from gateway_client.wire.reservations import NewReservation
from gateway_middleware import Principal
from gateway_middleware.errors import GatewayError
from gateway_middleware.management import reservations
from gateway_middleware.management.operation import OperationContext
from tests.support.managed_gateway import LLAMA, MANAGER, get_status_and_code, parse_utc

RESERVATIONS_PATH = "/endpoints/research-llama/reservations"
ORDER = {"units": 50, "term_months": 1}
NEW_ENDPOINT = {"name": "sales-llama", "model": "llama-4", "workspace": "sales", **ORDER}
INVALID_ORDERS = [
    *(
        ({"units": units}, 422, "invalid_units", "units")
        for units in (0, 49, 75, -50, 50.5, "50", True, 10**30)
    ),
    *(({"term_months": months}, 422, "unknown_term", "term_months") for months in (0, 2, 12)),
    ({"units": 500}, 409, "sold_out", "Only 450 of the 500"),
    ({"unit": 50}, 422, "invalid_value", "Did you mean 'units'?"),
]


async def test_purchase_returns_its_term_and_price(managed_gateway):
    await managed_gateway.reserve_capacity()
    response = await managed_gateway.create_reservation(
        100, 3, principal=MANAGER, starts_at="2027-02-01T01:30:00+05:30"
    )
    assert response.status == 201
    assert response.json == {
        "id": response.json["id"],
        "endpoint": "research-llama",
        "model": "llama-4",
        "workspace": "research",
        "units": 100,
        "term_months": 3,
        "starts_at": "2027-01-31T20:00:00Z",
        "expires_at": "2027-04-30T20:00:00Z",
        "status": "scheduled",
        "unit_price": "51.00",
        "total_price": "15300.00",
        "renews": None,
    }
    assert await managed_gateway.request_json("GET", f"/reservations/{response.json['id']}") == response.json


async def test_purchase_is_active_immediately_at_a_fractional_clock_time(managed_gateway):
    managed_gateway.clock.advance(0.1234567)
    assert (await managed_gateway.reserve_capacity())["status"] == "active"
    assert (await managed_gateway.chat()).status == 200


async def test_invalid_change_is_rejected_with_its_reason_and_changes_nothing(managed_gateway):
    reservation_path = f"/reservations/{(await managed_gateway.reserve_capacity())['id']}"
    before = await managed_gateway.dump_state()
    for method, path, body, status, code, reason in [
        *(
            ("POST", RESERVATIONS_PATH, ORDER | overrides, *expected)
            for overrides, *expected in INVALID_ORDERS
        ),
        *(
            ("POST", "/endpoints", NEW_ENDPOINT | overrides, *expected)
            for overrides, *expected in INVALID_ORDERS
        ),
        *(
            ("POST", f"{reservation_path}/renew", overrides, *expected)
            for overrides, *expected in INVALID_ORDERS
            if expected[0] == 422
        ),
        (
            "POST",
            RESERVATIONS_PATH,
            ORDER | {"starts_at": "2027-01-15T08:59:59Z"},
            422,
            "start_in_past",
            "in the past",
        ),
        (
            "POST",
            RESERVATIONS_PATH,
            ORDER | {"starts_at": "0001-01-01T00:00:00+14:00"},
            422,
            "start_in_past",
            "in the past",
        ),
        (
            "POST",
            RESERVATIONS_PATH,
            ORDER | {"starts_at": "9999-12-31T23:59:59-12:00"},
            422,
            "invalid_value",
            "years away",
        ),
        (
            "POST",
            RESERVATIONS_PATH,
            ORDER | {"starts_at": "2027-06-01T00:00:00"},
            422,
            "invalid_value",
            "timezone",
        ),
        (
            "POST",
            "/endpoints",
            NEW_ENDPOINT | {"model": "lama-4"},
            422,
            "unknown_model",
            "Did you mean 'llama-4'?",
        ),
        (
            "POST",
            "/endpoints",
            NEW_ENDPOINT | {"workspace": "sale"},
            422,
            "unknown_workspace",
            "Did you mean 'sales'?",
        ),
        (
            "POST",
            "/endpoints",
            NEW_ENDPOINT | {"workspace": "research"},
            409,
            "endpoint_exists",
            "'research-llama'",
        ),
        ("POST", "/endpoints", NEW_ENDPOINT | {"name": "research-llama"}, 409, "name_taken", "already"),
        ("POST", "/endpoints", NEW_ENDPOINT | {"name": "app"}, 409, "name_taken", "already"),
        ("POST", "/endpoints", NEW_ENDPOINT | {"name": "a b"}, 422, "invalid_value", "letters, digits"),
        ("POST", "/endpoints/app/reservations", ORDER, 409, "owned_by_file", "config file"),
        ("POST", "/endpoints/nowhere/reservations", ORDER, 404, "not_found", "'nowhere'"),
        ("DELETE", reservation_path, b"", 409, "reservation_final", "cannot be cancelled"),
        ("PATCH", reservation_path, {"units": 100}, 409, "reservation_final", "or edited"),
        ("PATCH", "/endpoints/research-llama", {"capacity": "priority"}, 409, "capacity_type_fixed", "never"),
        ("DELETE", "/endpoints/research-llama", b"", 409, "endpoint_in_use", "2027-02-15T09:00:00Z"),
        ("DELETE", "/endpoints/app", b"", 409, "owned_by_file", "config file"),
    ]:
        response = await managed_gateway.request_api(method, path, body)
        assert get_status_and_code(response) == (status, code), (path, body)
        assert reason in response.error["message"], (path, body)
    for path, body in [
        (RESERVATIONS_PATH, ORDER),
        ("/endpoints", NEW_ENDPOINT),
        (f"{reservation_path}/renew", {}),
    ]:
        response = await managed_gateway.request_api("POST", path, body, principal="alice")
        assert get_status_and_code(response) == (403, "permission_denied")
        assert "needs MANAGE on 'llama-4'" in response.error["message"]
    assert await managed_gateway.dump_state() == before


async def test_endpoint_defaults_to_the_workspace_of_the_principal(open_managed_gateway):
    managed_gateway = open_managed_gateway(llama={"manage": ["alice"]})
    created = await managed_gateway.request_json(
        "POST", "/endpoints", {"name": "mine", "model": "llama-4", **ORDER}, principal="alice"
    )
    assert (created["workspace"], created["coverage"], created["tpm"]) == ("research", 50, 5000)


async def test_max_units_applies_at_every_instant_across_all_workspaces(managed_gateway):
    await managed_gateway.reserve_capacity(100)
    await managed_gateway.reserve_capacity(50, workspace="sales")
    assert (
        await managed_gateway.create_reservation(
            450, endpoint="sales-llama", starts_at="2027-03-01T00:00:00Z"
        )
    ).status == 201
    assert (await managed_gateway.list_items("/models"))[0]["free_units"] == 350
    assert get_status_and_code(await managed_gateway.create_reservation(100, 3)) == (409, "sold_out")
    assert (await managed_gateway.create_reservation(50, 3)).status == 201
    assert (await managed_gateway.create_reservation(300, 1)).status == 201
    assert (await managed_gateway.list_items("/models"))[0]["free_units"] == 0
    assert get_status_and_code(
        await managed_gateway.create_reservation(50, starts_at="2027-02-15T08:59:59Z")
    ) == (
        409,
        "sold_out",
    )
    assert (await managed_gateway.create_reservation(450, starts_at="2027-04-01T00:00:00Z")).status == 201


async def test_reservation_has_one_successor_that_starts_at_its_expiry(managed_gateway):
    first = await managed_gateway.reserve_capacity(500)
    responses = await asyncio.gather(
        *(managed_gateway.request_api("POST", f"/reservations/{first['id']}/renew") for _ in range(3))
    )
    (second,) = [response.json for response in responses if response.status == 201]
    assert {get_status_and_code(response) for response in responses if response.status != 201} == {
        (409, "already_renewed")
    }
    assert (second["starts_at"], second["units"], second["renews"]) == (first["expires_at"], 500, first["id"])

    third = await managed_gateway.request_json(
        "POST", f"/reservations/{second['id']}/renew", {"units": 100, "term_months": 3}
    )
    assert (third["expires_at"], third["total_price"]) == ("2027-06-15T09:00:00Z", "15300.00")
    managed_gateway.clock.now = parse_utc("2027-06-15T09:00:01")
    assert get_status_and_code(
        await managed_gateway.request_api("POST", f"/reservations/{third['id']}/renew")
    ) == (
        409,
        "too_late_to_renew",
    )


async def test_endpoint_is_deletable_after_its_last_expiry_and_reservations_are_kept(managed_gateway):
    first = await managed_gateway.reserve_capacity()
    await managed_gateway.create_reservation(starts_at="2027-03-01T00:00:00Z")
    managed_gateway.clock.now = parse_utc("2027-02-20T00:00:00")
    assert get_status_and_code(await managed_gateway.request_api("DELETE", "/endpoints/research-llama")) == (
        409,
        "endpoint_in_use",
    )
    managed_gateway.clock.now = parse_utc("2027-04-01T00:00:00")
    assert (
        await managed_gateway.request_api("DELETE", "/endpoints/research-llama", principal="alice")
    ).status == 403
    assert (await managed_gateway.request_api("DELETE", "/endpoints/research-llama")).status == 204
    assert await managed_gateway.request_json("GET", f"/reservations/{first['id']}") == first | {
        "status": "expired"
    }

    recreated = await managed_gateway.reserve_capacity()
    assert await managed_gateway.list_items(RESERVATIONS_PATH) == [recreated]
    assert len(await managed_gateway.list_items("/reservations?status=expired")) == 2


async def test_repeated_idempotency_key_returns_the_first_response_and_purchases_nothing(
    open_managed_gateway,
):
    managed_gateway, other = open_managed_gateway(), open_managed_gateway()
    await managed_gateway.reserve_capacity()
    key = {"idempotency-key": "order-1"}
    responses = await asyncio.gather(
        *(worker.create_reservation(headers=key) for worker in (managed_gateway, other) * 3)
    )
    managed_gateway.clock.advance(40 * 86_400)
    responses.append(
        await managed_gateway.request_api(
            "POST", RESERVATIONS_PATH, b'{ "term_months": 1, "units": 50 }', headers=key
        )
    )
    assert {(response.status, response.body) for response in responses} == {(201, responses[0].body)}
    assert (
        len(await managed_gateway.list_items(RESERVATIONS_PATH))
        == len(await managed_gateway.list_items("/audit?action=reservation.create"))
        == 2
    )


async def test_idempotency_key_is_scoped_to_one_principal_and_one_request(managed_gateway):
    await managed_gateway.reserve_capacity()
    await managed_gateway.reserve_capacity(workspace="sales")
    key = {"idempotency-key": "order-1"}
    assert (await managed_gateway.create_reservation(75, headers=key)).status == 422
    assert (await managed_gateway.create_reservation(headers=key)).status == 201
    assert get_status_and_code(await managed_gateway.create_reservation(100, headers=key)) == (
        422,
        "idempotency_key_reused",
    )
    assert get_status_and_code(
        await managed_gateway.create_reservation(endpoint="sales-llama", headers=key)
    ) == (
        422,
        "idempotency_key_reused",
    )
    assert (await managed_gateway.create_reservation(headers=key, principal="alice")).status == 403
    assert (await managed_gateway.create_reservation(headers=key, principal=MANAGER)).status == 201
    assert await managed_gateway.get_coverage() == 150


async def test_purchase_is_made_once_when_retried_after_a_disconnect(managed_gateway):
    await managed_gateway.reserve_capacity()
    key = {"idempotency-key": "order-1"}
    cancelled_request = managed_gateway.create_reservation(headers=key).start()
    await asyncio.sleep(0.002)
    cancelled_request.task.cancel()
    assert (await managed_gateway.create_reservation(headers=key)).status == 201
    assert await managed_gateway.get_coverage() == 100


async def test_model_name_with_a_slash_can_be_sized_and_reserved(open_managed_gateway):
    name = "meta-llama/Llama-4:scout"
    managed_gateway = open_managed_gateway(top_level={"models": {name: LLAMA}}, route=[f"reserved:{name}"])
    workload = {"requests_per_minute": 10, "input_tokens": 600, "output_tokens": 50}
    assert await managed_gateway.request_json(
        "POST", f"/models/{name}/estimate", workload, principal="alice"
    ) == {
        "units": 100,
        "tokens_per_minute": 8000,
        "quotes": [
            {"term_months": 1, "unit_price": "60.00", "total_price": "6000.00"},
            {"term_months": 3, "unit_price": "51.00", "total_price": "15300.00"},
        ],
    }
    await managed_gateway.request_json("POST", "/endpoints", NEW_ENDPOINT | {"model": name})
    assert (await managed_gateway.chat("carol")).endpoint == "sales-llama"


async def test_operations_enforce_their_rules_without_http(managed_gateway):
    await managed_gateway.reserve_capacity()
    order = NewReservation(units=100, term_months=1)
    manager = OperationContext(managed_gateway.app.gateway, Principal("dave", ["ml-ops"]), "order-1")
    reservation = await reservations.create_reservation(manager, "research-llama", order)
    assert await reservations.create_reservation(manager, name="research-llama", body=order) == reservation
    with pytest.raises(GatewayError, match="needs MANAGE"):
        await reservations.create_reservation(
            manager._replace(principal=Principal("alice", ["research"])), "research-llama", order
        )
    assert await managed_gateway.get_coverage() == 150


async def test_write_to_an_invisible_resource_returns_404(managed_gateway):
    reservation = await managed_gateway.reserve_capacity()
    for method, path, body in [
        ("POST", "/endpoints/research-llama/reservations", {"units": 50, "term_months": 1}),
        ("POST", f"/reservations/{reservation['id']}/renew", {}),
        ("DELETE", "/endpoints/research-llama", b""),
    ]:
        assert get_status_and_code(
            await managed_gateway.request_api(method, path, body, principal="carol")
        ) == (
            404,
            "not_found",
        )
        assert get_status_and_code(
            await managed_gateway.request_api(method, path, body, principal="alice")
        ) == (
            403,
            "permission_denied",
        )


async def test_preview_validates_purchases_nothing_and_detects_a_repeat(managed_gateway):
    first, order = await managed_gateway.reserve_capacity(), {"units": 50, "term_months": 3}
    for path, body in [
        ("/endpoints", {"name": "more", "model": "llama-4", **order}),
        ("/endpoints/research-llama/reservations", order),
        (f"/reservations/{first['id']}/renew", order),
    ]:
        before, key = await managed_gateway.dump_state(), {"idempotency-key": path}
        preview = await managed_gateway.request_json("POST", f"{path}/preview", body, headers=key)
        assert (preview["total_price"], preview.pop("already_bought")) == ("7650.00", False)
        assert (
            get_status_and_code(
                await managed_gateway.request_api("POST", f"{path}/preview", body, principal="bob")
            )[0]
            == 403
        )
        assert get_status_and_code(
            await managed_gateway.request_api("POST", f"{path}/preview", body | {"units": 550})
        ) == (409, "sold_out")
        assert await managed_gateway.dump_state() == before
        await managed_gateway.request_json("POST", path, body, headers=key)
        assert preview.items() <= (await managed_gateway.list_items("/reservations"))[-1].items()
        assert (await managed_gateway.request_json("POST", f"{path}/preview", body, headers=key))[
            "already_bought"
        ]
