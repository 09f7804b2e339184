"""Regression tests for the failures that `python -m fuzz.api` found."""

import re

import pytest

from tests.support.managed_gateway import get_status_and_code


async def test_integer_may_be_sent_as_an_integral_float(managed_gateway):
    reservation = await managed_gateway.reserve_capacity(units=100.0, term_months=3.0)
    assert (reservation["units"], reservation["total_price"]) == (100, "15300.00")
    limit = await managed_gateway.request_json("PUT", "/services/chat/limits/default_user", b'{"tpm": 2e4}')
    assert repr(limit["tpm"]) == "20000"


@pytest.mark.parametrize("number", ["1.5", "1e999", "-1e999", "1e300", "9" * 400, '"1"', "true"])
async def test_non_integer_count_is_rejected(managed_gateway, number):
    response = await managed_gateway.request_api(
        "PUT", "/services/chat/limits/default_user", f'{{"qpm": {number}}}'.encode()
    )
    assert (*get_status_and_code(response), response.error["param"]) == (422, "invalid_value", "qpm")


async def test_openapi_pattern_and_error_message_describe_the_money_format(managed_gateway):
    await managed_gateway.reserve_capacity()
    schemas = (await managed_gateway.request_json("GET", "/openapi.json"))["components"]["schemas"]
    pattern = schemas["NewReservation"]["properties"]["unit_price"]["anyOf"][0]["pattern"]
    assert re.search(pattern, "60.00")
    assert not re.search(pattern, "sixty")
    assert '"60.00"' in (await managed_gateway.create_reservation(unit_price="sixty")).error["message"]


async def test_price_sent_as_a_json_number_keeps_its_decimal_value(open_managed_gateway):
    managed_gateway = open_managed_gateway(llama={"unit_price": {"1": "60.10"}})
    await managed_gateway.reserve_capacity()
    assert (await managed_gateway.create_reservation(unit_price=60.1)).status == 201
