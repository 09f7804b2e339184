"""What docs/architecture.md promises about adding a limit dimension or an event sink."""

import asyncio

from msgspec.structs import replace

from gateway_middleware.admission.limit_policy import LimitPolicy
from gateway_middleware.limiter.dimensions import Metric
from gateway_middleware.pricing import Weights
from tests.support.formats import make_completion


async def test_limit_with_another_metric_is_held_and_settled_in_that_metric(make_gateway, model, monkeypatch):
    resolve_limits = LimitPolicy.resolve_limits

    def resolve_input_limits(policy, principal):
        limits, metric = resolve_limits(policy, principal), Metric("tokens", Weights(output=0))
        return replace(limits, required=[replace(counter, metric=metric) for counter in limits.required])

    monkeypatch.setattr(LimitPolicy, "resolve_limits", resolve_input_limits)
    gateway = make_gateway({"default_user": {"tpm": 1000}})
    model.default = make_completion(300, 5000)
    assert await gateway.count_admitted(5) == 3
    assert await gateway.get_used_tokens() == 900


async def test_failing_sink_affects_neither_the_response_nor_other_sinks(make_gateway, caplog):
    gateway, events = make_gateway({"service": {"qpm": 1}}), []
    gateway.app.gateway.sinks.request_finished += [lambda event: 1 / 0, events.append]
    assert await gateway.count_admitted(2) == 1
    assert [event.status for event in events] == [200, 429]
    assert caplog.text.count("The event sink") == 2


async def test_sink_added_during_a_request_gets_only_later_requests(make_gateway, model):
    gateway, events = make_gateway(), []
    model.enqueue_responses(make_completion().with_prefix(finish := asyncio.Event()))
    in_flight = await gateway.start_request(gateway.chat("alice"))
    gateway.app.gateway.sinks.request_finished.append(events.append)
    finish.set()
    await in_flight
    await gateway.chat("bob")
    assert [event.principal.name for event in events] == ["bob"]
