import asyncio

import pytest

from tests.console.client import ORDER

ADD_CAPACITY_PATH = "/endpoints/research-llama/add"
HIGHER_PRICES = {"unit_price": {"1": 70, "3": 61}}


async def test_review_shows_the_price_and_finality_and_purchases_nothing(managed_gateway, open_console):
    before = await managed_gateway.dump_state()
    review = await (await open_console(managed_gateway, "dave")).review_order("/new/endpoint", **ORDER)
    for expected_text in ("Buy for 7,650.00", "It cannot be cancelled", "Expires 2027-04-15 09:00 UTC"):
        assert expected_text in review.text
    assert await managed_gateway.dump_state() == before


async def test_resubmitted_form_purchases_once_and_a_new_form_purchases_again(managed_gateway, open_console):
    await managed_gateway.reserve_capacity(50)
    dave = await open_console(managed_gateway, "dave")
    review = await dave.review_order(ADD_CAPACITY_PATH, units=100)
    pages = await asyncio.gather(*(dave.submit(review) for _ in range(3)))
    pages.append(
        await dave.submit(await dave.get(ADD_CAPACITY_PATH, **review.response.url.params))
    )  # go back and resubmit
    assert all("The reservation is purchased" in page.text for page in pages)
    assert await managed_gateway.get_coverage() == 150
    await dave.submit(await dave.review_order(ADD_CAPACITY_PATH, units=100))
    assert await managed_gateway.get_coverage() == 250


@pytest.mark.parametrize("path", ["/new/endpoint", ADD_CAPACITY_PATH, "/reservations/{id}/renew"])
async def test_price_change_after_the_review_shows_a_new_review(open_managed_gateway, open_console, path):
    managed_gateway, repriced_gateway = open_managed_gateway(), open_managed_gateway(llama=HIGHER_PRICES)
    path, order = (
        path.format(**await managed_gateway.reserve_capacity()),
        {**ORDER, "name": "new", "workspace": "sales"},
    )
    review = await (await open_console(managed_gateway)).review_order(path, **order)
    erin = await open_console(repriced_gateway)
    second_review = await erin.submit(review)
    assert second_review.status == 409
    for expected_text in (
        "nothing was purchased",
        "now costs 61.00 a month, where it was 51.00",
        "Buy for 9,150.00",
    ):
        assert expected_text in second_review.text
    assert len(await managed_gateway.list_items("/reservations")) == 1
    await erin.submit(second_review)
    assert (await managed_gateway.list_items("/reservations"))[1]["total_price"] == "9150.00"


async def test_going_back_after_a_price_change_does_not_purchase_again(open_managed_gateway, open_console):
    managed_gateway, repriced_gateway = open_managed_gateway(), open_managed_gateway(llama=HIGHER_PRICES)
    await managed_gateway.reserve_capacity(50)
    before, after = await open_console(managed_gateway), await open_console(repriced_gateway)
    review = await before.review_order(ADD_CAPACITY_PATH, units=100)
    await before.submit(review)
    assert (
        "is purchased"
        in (await after.submit(await after.get(ADD_CAPACITY_PATH, **review.response.url.params))).text
    )
    assert await managed_gateway.get_coverage() == 150


@pytest.mark.parametrize("price", ["", "sNaN"])
async def test_order_without_a_valid_price_is_rejected(managed_gateway, open_console, price):
    erin = await open_console(managed_gateway)
    assert (
        await erin.submit(await erin.review_order("/new/endpoint", **ORDER), unit_price=price)
    ).status == 422
    assert await managed_gateway.list_items("/reservations") == []


@pytest.mark.parametrize(
    ("invalid_fields", "expected_text"),
    [
        ({"units": "70"}, "Ask for 50 or 100"),
        ({"units": "many"}, "units: Expected `int`"),
        ({"units": "550"}, "Only 500 of the 500 units"),
        ({"name": "two words"}, "Use letters, digits"),
        ({"fallback": "app"}, "Choose the service"),
    ],
)
async def test_invalid_order_returns_the_form_with_the_error_and_the_input(
    managed_gateway, open_console, invalid_fields, expected_text
):
    page = await (await open_console(managed_gateway)).review_order(
        "/new/endpoint", **{**ORDER, **invalid_fields}
    )
    assert page.status in (409, 422)
    assert expected_text in page.text
    assert invalid_fields.items() <= page.fields.items()


async def test_estimator_and_prices_work_without_javascript(managed_gateway, open_console):
    workload = {"requests_per_minute": 10, "input_tokens": 1000, "output_tokens": 100, "cached_percent": 50}
    page = await (await open_console(managed_gateway)).get("/new/endpoint", units=100, **workload)
    assert "9,000 weighted tokens a minute need 100 units" in page.text
    assert "3 months 15,300.00 51.00 a unit a month, 15% less" in page.text


async def test_endpoint_and_service_are_created_atomically(managed_gateway, open_console):
    erin = await open_console(managed_gateway)
    review = await erin.review_order("/new/endpoint", **ORDER, service="+", fallback="app")
    assert "no longer apply" in review.text
    assert (await erin.submit(review, fallback="nowhere")).status == 422
    assert await managed_gateway.list_items("/reservations") == []
    await erin.submit(review)
    assert (await managed_gateway.request_json("GET", "/services/research-llama"))["route"] == [
        "reserved:llama-4",
        "app",
    ]
    responses = [await managed_gateway.chat(principal) for principal in ("alice", "carol")]
    assert [response.headers["x-gateway-endpoint"] for response in responses] == ["research-llama", "app"]


@pytest.mark.parametrize(
    ("route", "expected_text"),
    [
        (
            ["reserved:llama-4", "app"],
            "Overflow goes to app. This route is changed in the config file.",
        ),
        (["reserved:llama-4"], "Overflow gets a 429."),
        (["app"], "A service in the config file gets it in its route there."),
    ],
)
async def test_no_service_or_fallback_is_offered_when_a_file_service_has_the_model(
    open_managed_gateway, open_console, route, expected_text
):
    page = await (await open_console(open_managed_gateway(models=["llama-4"], route=route))).get(
        "/new/endpoint"
    )
    assert expected_text in page.text
    assert not {"service", "fallback"} & page.fields.keys()


async def test_api_service_is_offered_a_new_route_instead_of_a_conflicting_service(
    managed_gateway, open_console
):
    await managed_gateway.request_json("POST", "/services", {"name": "mine", "models": ["llama-4"]})
    page = await (await open_console(managed_gateway)).get("/new/endpoint")
    assert ("Replace the route of mine" in page.text, "Create a service" in page.text) == (True, False)


async def test_reservation_can_start_in_the_future(managed_gateway, open_console):
    await managed_gateway.reserve_capacity()
    erin = await open_console(managed_gateway)
    await erin.submit(await erin.review_order(ADD_CAPACITY_PATH, starts_at="2027-02-01T12:30"))
    assert (await managed_gateway.list_items("/reservations"))[1]["starts_at"] == "2027-02-01T12:30:00Z"


async def test_coverage_drop_warning_appears_and_a_renewal_clears_it(managed_gateway, open_console, clock):
    first = await managed_gateway.reserve_capacity(100)
    assert "drops to" not in (await (await open_console(managed_gateway)).get()).text
    clock.advance(21 * 86400)
    erin = await open_console(managed_gateway)
    assert "research-llama drops to 0 units in 10 days" in (await erin.get()).text
    page = await erin.submit(await erin.review_order(f"/reservations/{first['id']}/renew"))
    assert all(expected_text in page.text for expected_text in ("scheduled 100", "Renewed"))
    assert "drops to" not in (await erin.get()).text


async def test_endpoint_is_deletable_only_after_expiry(managed_gateway, open_console, clock):
    await managed_gateway.reserve_capacity()
    path = "/endpoints/research-llama/delete"
    assert (await (await open_console(managed_gateway)).post(path)).status_code == 409
    clock.advance(31 * 86400)
    erin = await open_console(managed_gateway)
    assert f"/gateway{path}" in (await erin.get("/endpoints/research-llama")).links
    assert "research-llama" not in (await erin.submit(await erin.get(path))).text
    assert "research-llama" in (await erin.get("/reservations", status="expired")).text


async def test_reservations_are_paginated_latest_first(open_managed_gateway, open_console):
    managed_gateway = open_managed_gateway(llama={"max_units": None})
    ids = [(await managed_gateway.reserve_capacity())["id"]] + [
        (await managed_gateway.create_reservation()).json["id"] for _ in range(29)
    ]
    erin = await open_console(managed_gateway)
    pages = [await erin.get("/endpoints/research-llama", skip=skip) for skip in (0, 25)]
    listed_ids = [[word for word in page.text.split() if word.startswith("res_")] for page in pages]
    assert listed_ids == [ids[:4:-1], ids[4::-1]]
    assert "/gateway/endpoints/research-llama?skip=25" in pages[0].links
