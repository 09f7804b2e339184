"""A service that reuses the name of an earlier one inherits none of its history."""

import asyncio

import pytest

from tests.support.managed_gateway import MANAGER, make_managed_config

LIMIT = {"qpm": 1, "shadow": True}
SERVICE = {"name": "ask", "models": ["ask"], "route": ["app"], "manage": [MANAGER]}


async def create_service(managed_gateway):
    await managed_gateway.request_json("POST", "/services", SERVICE)
    await managed_gateway.request_json("PUT", "/services/ask/limits/default_user", LIMIT)


async def send_requests(managed_gateway, principal, count=2):
    for _ in range(count):
        assert (
            await managed_gateway.request("/v1/chat/completions", {"model": "ask"}, principal=principal)
        ).status == 200


async def read_visible_history(managed_gateway):
    """Return everything that the manager can read about the principals of the service `ask`."""

    async def read_column(path, key):
        return [row[key] for row in await managed_gateway.list_items(path, principal=MANAGER)]

    statements = await managed_gateway.list_items("/statements", principal=MANAGER)
    metrics = await managed_gateway.request_json("GET", "/services/ask/metrics?step=day", principal=MANAGER)
    return {
        "callers": await read_column("/services/ask/callers", "principal"),
        "shadow hits": await read_column("/services/ask/shadow-hits", "principal"),
        "usage": await read_column("/usage", "principal"),
        "by service": await read_column("/usage?by=service", "service"),
        "workspaces": await read_column("/usage?service=ask&by=workspace", "workspace"),
        "billed": [statement["workspace"] for statement in statements for line in statement["usage"]],
        "requests": metrics["total"]["requests"],
    }


ONLY_CAROL = {
    **{key: ["carol"] for key in ("callers", "shadow hits", "usage")},
    "by service": ["ask"],
    "workspaces": ["sales"],
    "billed": ["sales"],
    "requests": 2,
}


@pytest.fixture
async def managed_gateway(open_managed_gateway):
    managed_gateway = open_managed_gateway(models=["llama-4"])
    await managed_gateway.reserve_capacity()
    await managed_gateway.reserve_capacity(workspace="sales")
    return managed_gateway


@pytest.fixture
def config_with_ask_service(database):
    config = make_managed_config(database.url, models=["llama-4"])
    keys = {key: value for key, value in SERVICE.items() if key != "name"}
    config["services"]["ask"] = {**keys, "limits": {"default_user": LIMIT}}
    return config


async def test_new_service_inherits_no_history_from_a_deleted_one(managed_gateway):
    await create_service(managed_gateway)
    await send_requests(managed_gateway, "alice")
    await managed_gateway.request_json("DELETE", "/services/ask")
    await create_service(managed_gateway)
    await send_requests(managed_gateway, "carol")

    assert await read_visible_history(managed_gateway) == ONLY_CAROL
    quota = await managed_gateway.request_json(
        "GET", "/services/ask/quota?principal=alice", principal=MANAGER
    )
    assert [line["used"] for line in quota["limits"]] == [0]


async def test_admins_and_principals_keep_the_usage_of_both_generations(managed_gateway):
    for _ in range(2):
        await create_service(managed_gateway)
        await send_requests(managed_gateway, "alice")
        await managed_gateway.request_json("DELETE", "/services/ask")

    for rows in (
        await managed_gateway.list_items("/usage?by=service&service=ask"),
        await managed_gateway.list_items("/usage?by=service", principal="alice"),
    ):
        assert [(row["service"], row["requests"]) for row in rows] == [("ask", 4)]
    (statement,) = await managed_gateway.list_items("/statements?workspace=research")
    assert [(line["service"], line["requests"]) for line in statement["usage"]] == [("ask", 2)] * 2


async def test_request_that_outlasts_its_service_is_not_attributed_to_the_new_one(managed_gateway, model):
    await create_service(managed_gateway)
    arrived, resume = asyncio.Event(), asyncio.Event()
    model.enqueue_responses(model.default.with_prefix(arrived.set, resume))
    slow_request = asyncio.create_task(send_requests(managed_gateway, "alice", 1))
    await arrived.wait()
    await managed_gateway.request_json("DELETE", "/services/ask")
    await create_service(managed_gateway)
    resume.set()
    await slow_request
    await send_requests(managed_gateway, "carol")
    assert await read_visible_history(managed_gateway) == ONLY_CAROL


async def test_new_service_inherits_no_history_from_one_removed_from_the_file(
    managed_gateway, open_managed_gateway, config_with_ask_service
):
    earlier_gateway = open_managed_gateway(config=config_with_ask_service)
    await send_requests(earlier_gateway, "alice")
    await earlier_gateway.app.gateway.close()
    await create_service(managed_gateway)
    await send_requests(managed_gateway, "carol")
    assert await read_visible_history(managed_gateway) == ONLY_CAROL


async def test_file_service_inherits_no_history_from_a_deleted_one(
    managed_gateway, open_managed_gateway, config_with_ask_service
):
    await create_service(managed_gateway)
    await send_requests(managed_gateway, "alice")
    await managed_gateway.request_json("DELETE", "/services/ask")
    await managed_gateway.app.gateway.close()
    later_gateway = open_managed_gateway(config=config_with_ask_service)
    await send_requests(later_gateway, "carol")
    assert await read_visible_history(later_gateway) == ONLY_CAROL


async def test_service_keeps_its_history_when_updated_or_moved_to_the_file(
    managed_gateway, open_managed_gateway, config_with_ask_service
):
    await create_service(managed_gateway)
    await send_requests(managed_gateway, "carol")
    await managed_gateway.request_json("PATCH", "/services/ask", {"hold": "none"})
    await managed_gateway.app.gateway.close()
    later_gateway = open_managed_gateway(config=config_with_ask_service)
    await later_gateway.request_json("DELETE", "/services/ask")  # the overridden API service
    assert await read_visible_history(later_gateway) == ONLY_CAROL
    scraped = await later_gateway.request("/gateway/metrics", b"", method="GET", principal="erin")
    assert b'requests_total{service="ask",status="200"} 2.0' in scraped.body
