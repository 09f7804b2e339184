"""A standalone gateway neither lists nor offers the `app` endpoint."""

import pytest

from gateway_middleware import create_app
from tests.support.managed_gateway import ManagedGateway, make_managed_config


@pytest.fixture
async def standalone_gateway(database, clock, upstream):
    with_url = {"url": f"{upstream.url}/v1"}
    config = make_managed_config(
        database.url, llama=with_url, endpoints={"spare": {"qpm": 5}, "gpu": with_url}
    )
    managed_gateway = ManagedGateway({}, clock=clock)
    managed_gateway.app = create_app(config, clock=clock, access_log=False)
    yield managed_gateway
    await managed_gateway.app.gateway.close()


async def test_no_list_or_page_contains_the_app_endpoint(standalone_gateway, open_console):
    assert [endpoint["name"] for endpoint in await standalone_gateway.list_items("/endpoints")] == [
        "gpu",
        "spare",
    ]
    for path in ("", "/metrics", "/reservations"):
        assert (await standalone_gateway.request_api("GET", f"/endpoints/app{path}")).status == 404
    assert (
        b'"app"'
        not in (await standalone_gateway.request("/gateway/metrics", method="GET", principal="erin")).body
    )
    for link, page in (await (await open_console(standalone_gateway)).crawl_links()).items():
        assert page.status == 200, link
        assert "/static/" in link or "app" not in page.text.split(), link


async def test_only_endpoints_with_a_url_are_offered_and_the_default_route_works(
    standalone_gateway, open_console
):
    erin = await open_console(standalone_gateway)
    order = await erin.get("/new/endpoint")
    assert ("gpu" in order.text, "spare" in order.text) == (True, False)
    form = await erin.get("/new/service")
    assert "step:spare" not in form.fields
    assert "is created" in (await erin.submit(form, name="ask", paths="/ask")).text
    assert (await standalone_gateway.request_json("GET", "/services/ask"))["route"] == ["gpu"]


async def test_error_for_a_service_with_no_route_lists_the_endpoints(standalone_gateway):
    response = await standalone_gateway.request_api("POST", "/services", {"name": "ask", "paths": ["/ask"]})
    assert "endpoints that have a url: gpu, reserved:llama-4" in response.error["message"]
