"""A priority endpoint is billed per token, at its own price."""

from tests.support.formats import make_completion

PRIORITY = {"capacity": "priority", "price": {"input": 2, "output": 10}}


async def test_overflow_to_a_priority_endpoint_is_billed_to_the_workspace(open_managed_gateway, model):
    managed_gateway = open_managed_gateway(route=["reserved:llama-4", "fast"], endpoints={"fast": PRIORITY})
    model.enqueue_responses(make_completion(1_000_000, 100_000))
    assert (await managed_gateway.chat()).endpoint == "fast"
    assert (await managed_gateway.request_json("GET", "/endpoints/fast"))["capacity"] == "priority"
    [statement] = await managed_gateway.list_items("/statements?workspace=research")
    assert (statement["overflow_cost"], statement["total"]) == ("3.00", "3.00")
