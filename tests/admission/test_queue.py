"""Queued admission: requests that wait up to `max_wait` for capacity on the primary."""

import asyncio

import httpx
import pytest

from gateway_middleware import GatewayMiddleware
from gateway_middleware.proxy.attempt import wait_for_disconnect
from tests.admission.helpers import (
    PRICE,
    collect_endpoints,
    make_overflow_options,
    make_request,
    parametrize_persistent_stores,
    start_queued_request,
)
from tests.support.clock import wait_until
from tests.support.formats import CHAT_PATH, make_completion, make_error_response, make_prompt
from tests.support.gateway import GatewayHarness, make_auth_headers, make_chat_config


@pytest.fixture
def start_full_gateway(start_gateway, clock):
    """A factory for a gateway whose full primary regains one request after each of `release_delays`."""

    async def start(*release_delays, limits=None, max_wait=30, **service):
        gateway = await start_gateway(
            limits, **{**make_overflow_options(qpm=len(release_delays)), **service}, max_wait=max_wait
        )
        now = clock.now + 60
        for seconds in release_delays:
            clock.now = now - 60 + seconds
            assert (await make_request(gateway, "erin")).endpoint == "ptu"
        clock.now = now
        return gateway

    return start


async def advance_and_pop_served(seconds, clock, requests):
    """Advance `clock` by `seconds`, pop the one request that finishes from `requests`, and return its key."""
    clock.advance(seconds)
    await wait_until(lambda: any(request.task.done() for request in requests.values()))
    [name] = [name for name, request in requests.items() if request.task.done()]
    assert requests.pop(name).endpoint == "ptu"
    return name


async def test_request_queues_when_expected_wait_is_within_max_wait(start_full_gateway, clock):
    request = await start_queued_request(make_request(await start_full_gateway(4)))
    clock.advance(4)
    assert ((await request).endpoint, request.overflow) == ("ptu", None)


async def test_request_overflows_when_expected_wait_exceeds_max_wait(start_full_gateway):
    response = await asyncio.wait_for(make_request(await start_full_gateway(31)).start(), 5)
    assert (response.endpoint, response.overflow) == ("shared", "capacity")


async def test_request_without_fallback_queues_instead_of_being_denied(start_full_gateway, clock):
    gateway = await start_full_gateway(4, 40, route=["ptu"])
    first_request = await start_queued_request(make_request(gateway))
    denied = await make_request(gateway)
    assert (denied.error["code"], denied.retry_after) == ("capacity_exceeded", 40)
    clock.advance(4)
    assert (await first_request).status == 200


async def test_refund_admits_queued_request_early(start_gateway, model, clock):
    gateway = await start_gateway(**make_overflow_options(tpm=1000), max_wait=90, hold="max_tokens")
    release = asyncio.Event()
    model.enqueue_responses(make_completion().with_prefix(release))
    slow_request = await gateway.start_request(make_request(gateway, max_tokens=900))
    request = await start_queued_request(make_request(gateway, max_tokens=900))
    release.set()
    assert [(await slow_request).endpoint, (await request).endpoint] == ["ptu", "ptu"]


async def test_queue_can_span_several_windows(start_full_gateway, clock):
    gateway = await start_full_gateway(10, max_wait=150)
    requests = {index: await start_queued_request(make_request(gateway)) for index in range(3)}
    assert await collect_endpoints(gateway, 1) == ["shared"]
    assert [await advance_and_pop_served(seconds, clock, requests) for seconds in (10, 60, 60)] == [0, 1, 2]


async def test_burst_queues_only_requests_that_fit_within_max_wait(start_full_gateway, clock):
    gateway = await start_full_gateway(2, 4, 40, 50)
    requests = [make_request(gateway).start() for _ in range(20)]
    await wait_until(lambda: sum(request.task.done() for request in requests) == 18)
    clock.advance(4)
    assert sorted([(await request).endpoint for request in requests]) == ["ptu"] * 2 + ["shared"] * 18


async def test_queue_serves_critical_principals_first_and_then_round_robin(start_full_gateway, clock):
    gateway = await start_full_gateway(2, 4, 6, 8, 10, 12, critical=["carol", "erin"], headroom=0)
    names = ["alice 1", "alice 2", "alice 3", "bob 1", "bob 2", "carol 1"]
    requests = {name: await start_queued_request(make_request(gateway, name.split()[0])) for name in names}
    order = [await advance_and_pop_served(2, clock, requests) for _ in names]
    assert order == ["carol 1", "alice 1", "bob 1", "alice 2", "bob 2", "alice 3"]


async def test_queued_non_critical_request_cannot_consume_headroom(start_full_gateway, clock):
    gateway = await start_full_gateway(2, 4, critical=["erin"], headroom=0.5)
    request = await start_queued_request(make_request(gateway))
    clock.advance(2)
    await asyncio.sleep(0.1)
    assert not request.task.done()
    assert await collect_endpoints(gateway, 1, "erin") == ["ptu"]
    assert (await request).endpoint == "shared"


async def test_round_robin_order_persists_after_queue_empties(start_full_gateway, clock):
    """Capacity for one request is released every 10 seconds, and the queue empties each time."""
    gateway = await start_full_gateway(4, 14, 24, 34, 44, 54, max_wait=6)
    reserved_principals = []
    for _ in range(4):
        heavy_request = await start_queued_request(make_request(gateway, "alice"))
        assert await collect_endpoints(gateway, 5, "alice") == ["shared"] * 5
        requests = {"alice": heavy_request}
        if reserved_principals[-1:] == ["alice"]:
            requests["bob"] = await start_queued_request(make_request(gateway, "bob"))
        clock.advance(4)
        reserved_principals += [
            name for name, request in requests.items() if (await request).endpoint == "ptu"
        ]
        clock.advance(6)
    assert reserved_principals == ["alice", "bob", "alice", "bob"]


async def test_full_queue_evicts_newest_request_of_heaviest_principal(start_full_gateway, clock):
    gateway = await start_full_gateway(2, 4, 6, 8, 10, max_waiting=3)
    requests = {f"alice {index}": await start_queued_request(make_request(gateway)) for index in (1, 2, 3)}
    assert await collect_endpoints(gateway, 1, "alice") == ["shared"]
    requests["bob"] = await start_queued_request(make_request(gateway, "bob"))
    assert (await requests.pop("alice 3")).endpoint == "shared"
    order = [await advance_and_pop_served(2, clock, requests) for _ in range(3)]
    assert order == ["alice 1", "bob", "alice 2"]


async def test_critical_request_evicts_from_full_queue_and_is_not_evicted(start_full_gateway, clock):
    gateway = await start_full_gateway(2, 4, 6, max_waiting=1, critical=["carol", "erin"], headroom=0)
    first_request = await start_queued_request(make_request(gateway))
    critical_request = await start_queued_request(make_request(gateway, "carol"))
    served_by = [(await first_request).endpoint, *await collect_endpoints(gateway, 1, "bob")]
    assert served_by == ["shared", "shared"]
    clock.advance(2)
    assert (await critical_request).endpoint == "ptu"


@pytest.mark.parametrize(
    "abort",
    [lambda request: request.disconnect(), lambda request: request.task.cancel()],
    ids=["disconnect", "cancel"],
)
async def test_aborted_request_is_dequeued_and_consumes_nothing(start_full_gateway, clock, model, abort):
    gateway = await start_full_gateway(2, 4, limits={"users": {"alice": {"qpm": 1}}})
    aborted_request = await start_queued_request(make_request(gateway))
    next_request = await start_queued_request(make_request(gateway, "bob"))
    abort(aborted_request)
    await wait_until(aborted_request.task.done)
    clock.advance(2)
    assert ((await next_request).endpoint, aborted_request.status, model.request_count) == ("ptu", None, 3)
    assert await collect_endpoints(gateway, 1, max_wait=0) == ["shared"]


async def test_queue_persists_across_config_reload(model, clock, tmp_path):
    config_path = tmp_path / "gateway.toml"
    config_template = (
        '[services.chat]\nroute = ["app", "shared"]\nmax_wait = {}\n[endpoints]\napp.qpm = 1\nshared = {{}}\n'
    )
    config_path.write_text(config_template.format(30))
    gateway = GatewayHarness(config_path, model=model, clock=clock)
    await make_request(gateway)
    clock.advance(50)
    request = await start_queued_request(make_request(gateway))
    config_path.write_text(config_template.format(0))
    await wait_until(lambda: gateway.app.gateway.get_snapshot().config.services["chat"].max_wait == 0)
    clock.advance(10)
    assert await collect_endpoints(gateway, 1) == ["shared"]
    assert ((await request).endpoint, gateway.app.gateway.controller.queues) == ("app", {})


async def test_cancelling_queued_requests_leaks_no_queue_or_task(start_full_gateway, clock):
    gateway = await start_full_gateway(2, 4)
    requests = [
        await start_queued_request(make_request(gateway, principal)) for principal in ("alice", "bob")
    ]
    assert wait_for_disconnect.__name__ in repr(asyncio.all_tasks())
    clock.advance(4)
    for request in requests:
        request.task.cancel()
    await asyncio.wait([request.task for request in requests])
    assert not gateway.app.gateway.controller.queues
    await wait_until(lambda: wait_for_disconnect.__name__ not in repr(asyncio.all_tasks()))


async def test_max_wait_does_not_abort_admitted_request(start_full_gateway, clock, model):
    gateway = await start_full_gateway(0.5, max_wait=2)
    release = asyncio.Event()
    model.enqueue_responses(make_completion().with_prefix(release))
    request = await start_queued_request(make_request(gateway))
    clock.advance(0.5)
    await wait_until(lambda: model.request_count == 2)
    clock.advance(500)
    await asyncio.sleep(0.1)
    release.set()
    assert ((await request).status, request.complete) == (200, True)


async def test_disconnect_after_queueing_reaches_app(start_full_gateway, clock, model):
    gateway = await start_full_gateway(2)
    model.enqueue_responses(make_completion().with_prefix(asyncio.Event()))
    request = await start_queued_request(make_request(gateway))
    clock.advance(2)
    await wait_until(lambda: model.request_count == 2)
    request.disconnect()
    await request
    assert model.last_request.disconnected


async def test_max_wait_header_lowers_timeout_and_cannot_raise_it(start_full_gateway, clock):
    gateway = await start_full_gateway(10, 40)
    assert (
        await collect_endpoints(gateway, 1, max_wait=9.5) + await collect_endpoints(gateway, 1, max_wait=0)
        == ["shared"] * 2
    )
    request = await start_queued_request(make_request(gateway, max_wait=20))
    assert await collect_endpoints(gateway, 1, max_wait=500) == ["shared"]
    clock.advance(10)
    assert (await request).endpoint == "ptu"


@pytest.mark.parametrize("header_value", ["soon", "-1", "nan", ""])
async def test_invalid_max_wait_header_returns_400(make_gateway, header_value):
    rejected = await make_request(make_gateway(max_wait=5), max_wait=header_value)
    assert (rejected.status, rejected.error["code"]) == (400, "invalid_header")


@pytest.fixture
def start_partly_full_gateway(start_gateway, clock):
    """A factory for a gateway and a large queued request. The primary has capacity for small requests."""

    async def start(services=(), **service):
        chat_service = {"route": ["ptu", "shared"], "max_wait": 90, "hold": "max_tokens", **service}
        top_level = {"services": {"chat": chat_service, **dict(services)}}
        gateway = await start_gateway(**make_overflow_options(tpm=1000), top_level=top_level)
        await gateway.consume_tokens(500, "erin")
        return gateway, await start_queued_request(make_request(gateway, max_tokens=900))

    return start


async def test_unqueued_request_cannot_take_capacity_from_queued_request(start_partly_full_gateway, clock):
    gateway, large_request = await start_partly_full_gateway()
    assert await collect_endpoints(gateway, 1, "bob", max_wait=0, max_tokens=1) == ["shared"]
    denied = await make_request(gateway, "bob", max_wait=0, max_tokens=1, capacity="reserved")
    assert (denied.error["code"], denied.retry_after) == ("capacity_exceeded", 60)
    error_codes = await collect_endpoints(gateway, 1, "bob", prompt=make_prompt(5000), capacity="reserved")
    assert error_codes == ["request_too_large"]
    clock.advance(60)
    assert (await large_request).endpoint == "ptu"
    assert await collect_endpoints(gateway, 1, "bob", max_wait=0, max_tokens=1) == ["ptu"]


async def test_request_to_another_service_cannot_take_capacity_from_queued_request(
    start_partly_full_gateway, clock
):
    gateway, large_request = await start_partly_full_gateway(
        {"other": {"models": ["small"], "route": ["ptu", "shared"]}}
    )
    assert await collect_endpoints(gateway, 1, "bob", model="small", max_tokens=1) == ["shared"]
    clock.advance(60)
    assert (await large_request).endpoint == "ptu"


async def test_critical_request_bypasses_non_critical_queue(start_partly_full_gateway):
    gateway, large_request = await start_partly_full_gateway(critical=["carol"], headroom=0)
    assert await collect_endpoints(gateway, 1, "carol", max_wait=0, max_tokens=1) == ["ptu"]
    large_request.disconnect()
    await large_request


@pytest.mark.parametrize("queue_length", [0, 1])
@pytest.mark.parametrize(
    "limits", [{"users": {"erin": {"qpm": 2}}}, {"groups": {"a": {"qpm": 1}, "b": {"qpm": 2}}}]
)
async def test_request_does_not_queue_for_principal_limit(start_full_gateway, clock, limits, queue_length):
    gateway = await start_full_gateway(2, 4, limits=limits, groups={"erin": ["a", "b"]})
    queued_requests = [await start_queued_request(make_request(gateway)) for _ in range(queue_length)]
    denied = await asyncio.wait_for(make_request(gateway, "erin").start(), 5)
    assert denied.error["code"] == "rate_limit_exceeded"
    clock.advance(2)
    await asyncio.gather(*queued_requests)


@parametrize_persistent_stores
async def test_request_does_not_queue_for_budget(start_gateway, clock):
    gateway = await start_gateway(
        endpoints={"app": {"qpm": 9, "price": PRICE, "budget": "1/minute"}}, max_wait=30
    )
    await gateway.consume_tokens(102)
    clock.advance(58)
    assert (await asyncio.wait_for(make_request(gateway).start(), 5)).error["code"] == "budget_exceeded"


@parametrize_persistent_stores
async def test_request_queues_for_split_when_any_member_will_have_capacity(start_gateway, clock):
    endpoints = {"east": {"price": PRICE, "budget": "0/day"}, "west": {"qpm": 1}}
    gateway = await start_gateway(route=[{"east": 1, "west": 1}, "app"], endpoints=endpoints, max_wait=30)
    assert await collect_endpoints(gateway, 1) == ["west"]
    clock.advance(50)
    request = await start_queued_request(make_request(gateway))
    clock.advance(10)
    assert (await request).endpoint == "west"


async def test_request_does_not_queue_for_capacity_that_expires_first(start_gateway, clock):
    gateway = await start_gateway(
        **make_overflow_options(qpm=1, expires_at=clock.get_datetime_after(58)), max_wait=30
    )
    await make_request(gateway)
    clock.advance(55)
    assert (await asyncio.wait_for(make_request(gateway).start(), 5)).endpoint == "shared"


async def test_shared_request_does_not_queue_for_reserved_capacity(start_full_gateway):
    assert await collect_endpoints(await start_full_gateway(2), 1, capacity="shared") == ["shared"]


async def test_request_queues_after_upstream_429_but_not_after_503(start_gateway, upstream, clock):
    gateway = await start_gateway(**make_overflow_options(url=upstream.url), max_wait=30)
    upstream.enqueue_responses(make_error_response(429, {"retry-after": "3"}))
    assert await collect_endpoints(gateway, 1) == ["shared"]
    request = await start_queued_request(make_request(gateway))
    clock.advance(3)
    assert (await request).endpoint == "ptu"
    upstream.enqueue_responses(make_error_response(503, {"retry-after": "3"}))
    assert await collect_endpoints(gateway, 2) == ["shared", "shared"]


async def test_queue_handles_disconnect_and_admission_under_uvicorn_with_real_clock(storage, serve, model):
    config = make_chat_config(
        **make_overflow_options(tpm=1000), max_wait=150, hold="max_tokens", top_level={"storage": storage}
    )
    release = asyncio.Event()
    model.enqueue_responses(make_completion().with_prefix(release))
    url = await serve(GatewayMiddleware(model, config))
    async with httpx.AsyncClient(base_url=url, headers=make_auth_headers("alice")) as client:

        def start_request(user, **options):
            return asyncio.ensure_future(
                client.post(CHAT_PATH, json={"max_tokens": 900, "user": user}, **options)
            )

        slow_request = start_request("slow")
        await wait_until(lambda: model.request_count)
        timed_out_request = start_request("timed out", timeout=httpx.Timeout(5, read=0.1))
        queued_request = start_request("queued")
        with pytest.raises(httpx.ReadTimeout):
            await timed_out_request
        # After this round trip, the server has detected that the other connection is closed.
        await client.options("/")
        release.set()
        responses = [await slow_request, await queued_request]
        assert [response.headers["x-gateway-endpoint"] for response in responses] == ["ptu", "ptu"]
    assert [received.json["user"] for received in model.requests if received.body] == ["slow", "queued"]


async def test_queue_times_out_when_clock_is_frozen(start_full_gateway):
    assert await collect_endpoints(await start_full_gateway(0.01, max_wait=0.05), 1) == ["shared"]
