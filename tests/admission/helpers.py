"""Requests with `x-gateway-*` headers, and routes for them. Prices are fictional."""

import pytest

from tests.support.clock import wait_until
from tests.support.formats import CHAT_PATH, make_chat_request

parametrize_persistent_stores = pytest.mark.parametrize(
    "storage", ["dir", "redis", "tls", "sentinel", "cluster"], indirect=True
)

PRICE = {"input": 1000, "cached": 100, "output": 10_000}
"""1,000 tokens cost 1 as input, 0.10 as cached input and 10 as output."""


def make_overflow_options(**capacity_settings):
    """Return `make_chat_config` arguments for the reserved endpoint `ptu` and the fallback `shared`."""
    return {
        "route": ["ptu", "shared"],
        "endpoints": {"ptu": {"capacity": "reserved", **capacity_settings}, "shared": {}},
    }


def make_request(gateway, principal="alice", prompt="Hello", *, capacity=None, max_wait=None, **fields):
    header_values = {"x-gateway-capacity": capacity, "x-gateway-max-wait": max_wait}
    headers = {name: str(value) for name, value in header_values.items() if value is not None}
    return gateway.request(
        CHAT_PATH, make_chat_request(prompt, **fields), principal=principal, headers=headers
    )


async def collect_endpoints(gateway, request_count, principal="alice", **options):
    """Send `request_count` sequential requests, and return the endpoint or the error code of each."""
    responses = [await make_request(gateway, principal, **options) for _ in range(request_count)]
    return [response.endpoint if response.status == 200 else response.error["code"] for response in responses]


async def start_queued_request(request):
    """Start `request`, and return it once it is queued: the gateway then calls `receive` a second time."""
    receive, receive_calls = request._receive, []

    async def count_and_receive():
        receive_calls.append(None)
        return await receive()

    request._receive = count_and_receive
    request.start()
    await wait_until(lambda: len(receive_calls) > 1 or request.task.done())
    assert not request.task.done(), request
    return request
