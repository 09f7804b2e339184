import asyncio
import itertools
import time
from email.utils import formatdate

import httpx
import pytest

from gateway_client import (
    AsyncGatewayClient,
    RateLimitError,
    RetryPolicy,
    ServerError,
    TransportError,
    UnreachableError,
)
from gateway_client.retry.headers import parse_rate_limit_windows
from gateway_client.retry.policy import Backoff
from tests.client.responses import URL, ChunkedBody, make_denial, make_success


def make_scripted_client(clock, responses, **policy):
    """Return a client whose server sends `responses` in order, and the list of request times."""
    responses, request_times = iter(responses), []

    def handle_request(request):
        request_times.append(clock.elapsed)
        return next(responses)

    return AsyncGatewayClient(
        URL, retry=RetryPolicy(**policy), transport=httpx.MockTransport(handle_request)
    ), request_times


def repeat_denial(headers):
    return (make_denial(headers) for _ in itertools.count())


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"retry-after": "30"}, 30),
        ({"retry-after": "2.5"}, 2.5),
        ({"retry-after": "13", "retry-after-ms": "12300"}, 12.3),
        ({"retry-after": "7", "retry-after-ms": "soon"}, 7),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:40 GMT", "date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 40),
    ],
)
async def test_retry_after_is_honored_with_small_jitter(clock, headers, delay):
    client, request_times = make_scripted_client(clock, [make_denial(headers), make_success()])
    await client.chat("m", "Hello")
    assert delay <= request_times[1] <= delay * 1.02


async def test_retry_after_date_uses_local_clock_without_date_header(clock):
    client, request_times = make_scripted_client(
        clock, [make_denial({"retry-after": formatdate(time.time() + 20, usegmt=True)}), make_success()]
    )
    await client.chat("m", "Hello")
    assert 20 <= request_times[1] <= 20.5


@pytest.mark.parametrize("value", ["invalid", "-5", "nan", "inf", "", "Wed, 21 Oct 2015 07:28:00 GMT"])
async def test_invalid_retry_after_falls_back_to_backoff(clock, value):
    client, request_times = make_scripted_client(clock, [make_denial({"retry-after": value}), make_success()])
    await client.chat("m", "Hello")
    assert 0.25 <= request_times[1] <= 0.51


@pytest.mark.parametrize(
    "headers", [{"retry-after": "3600"}, {"retry-after": "1", "x-should-retry": "false"}]
)
async def test_non_retryable_denial_is_raised_immediately_and_pauses_nothing(clock, headers):
    client, _ = make_scripted_client(clock, [make_denial(headers), make_success()])
    with pytest.raises(RateLimitError):
        await client.chat("m", "Hello")
    await client.chat("m", "Hello")
    assert clock.elapsed < 0.01


async def test_backoff_doubles_up_to_max_backoff(clock):
    client, request_times = make_scripted_client(
        clock, repeat_denial({}), initial_backoff=1, max_backoff=8, max_attempts=8
    )
    with pytest.raises(RateLimitError):
        await client.chat("m", "Hello")
    delays = [later - earlier for earlier, later in itertools.pairwise(request_times)]
    for delay, max_delay in zip(delays, [1, 2, 4, 8, 8, 8, 8], strict=True):
        assert max_delay / 2 <= delay <= max_delay + 0.01


def test_delays_are_jittered():
    backoff = Backoff(RetryPolicy())
    backoff.record_failure()
    assert len({backoff.compute_delay() for _ in range(20)}) > 10
    assert len({backoff.compute_delay(retry_after=5) for _ in range(20)}) > 10


async def test_zero_retry_after_does_not_cause_tight_loop(clock):
    client, request_times = make_scripted_client(clock, repeat_denial({"retry-after": "0"}), deadline=10)
    with pytest.raises(RateLimitError):
        await client.chat("m", "Hello")
    assert len(request_times) < 60


async def test_request_fails_when_next_delay_exceeds_deadline(clock):
    client, request_times = make_scripted_client(clock, repeat_denial({"retry-after": "50"}))
    with pytest.raises(RateLimitError):
        await client.chat("m", "Hello")
    assert len(request_times) == 3
    assert 100 <= clock.elapsed <= 103


async def test_persistent_failure_is_raised_by_deadline(clock):
    client, request_times = make_scripted_client(
        clock, (httpx.Response(503) for _ in itertools.count()), deadline=30
    )
    with pytest.raises(ServerError):
        await client.request("GET", "/v1/models")
    assert len(request_times) > 5
    assert 22 <= clock.elapsed <= 30


async def test_last_denial_is_raised_when_attempts_are_exhausted(gateway, chat_route):
    chat_route.side_effect = [make_denial({"retry-after-ms": str(delay)}) for delay in (1, 2, 3)]
    with pytest.raises(RateLimitError) as exc_info:
        await gateway.chat("m", "Hello")
    assert (exc_info.value.retry_after, chat_route.call_count) == (0.003, 3)


async def test_cancelled_request_stops_immediately_and_next_is_sent(clock):
    client, request_times = make_scripted_client(clock, [make_denial({"retry-after": "60"}), make_success()])
    first, second = (asyncio.create_task(client.chat("m", "Hello")) for _ in range(2))
    await asyncio.sleep(1)
    first.cancel()
    with pytest.raises(asyncio.CancelledError):
        await first
    assert clock.elapsed < 1.01
    assert (await second).text == "Hi"
    assert len(request_times) == 2


LOST_RESPONSES = {
    "no response": lambda: httpx.ReadError("reset"),
    "timeout": lambda: httpx.ReadTimeout("timed out"),
    "truncated body": lambda: httpx.Response(201, stream=ChunkedBody(b"{", httpx.ReadError("reset"))),
    "bad gateway": lambda: httpx.Response(502),
}


@pytest.mark.parametrize("make_outcome", LOST_RESPONSES.values(), ids=LOST_RESPONSES)
async def test_post_with_idempotency_key_is_retried_with_same_key(gateway, server, make_outcome):
    route = server.post("/buy").mock(side_effect=[make_outcome(), httpx.Response(201)])
    await gateway.request("POST", "/buy", json={"units": 50}, headers={"Idempotency-Key": "k1"})
    sent = [(call.request.headers["idempotency-key"], call.request.content) for call in route.calls]
    assert sent == [("k1", b'{"units":50}')] * 2


@pytest.mark.parametrize("make_outcome", LOST_RESPONSES.values(), ids=LOST_RESPONSES)
async def test_post_without_idempotency_key_is_not_retried_after_sending(gateway, server, make_outcome):
    route = server.post("/buy").mock(side_effect=[make_outcome(), httpx.Response(201)])
    with pytest.raises((TransportError, ServerError)):
        await gateway.request("POST", "/buy", json={"units": 50})
    assert route.call_count == 1


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
async def test_idempotent_method_is_retried(gateway, server, method):
    server.request(method, "/thing").side_effect = [httpx.ReadError, httpx.Response(503), httpx.Response(200)]
    assert (await gateway.request(method, "/thing")).status_code == 200


async def test_connect_error_is_retried(gateway, chat_route):
    chat_route.side_effect = [httpx.ConnectError, httpx.PoolTimeout, make_success()]
    assert (await gateway.chat("m", "Hello")).text == "Hi"


async def test_untrusted_certificate_is_not_retried(gateway, chat_route):
    chat_route.side_effect = httpx.ConnectError("[SSL: CERTIFICATE_VERIFY_FAILED] self-signed certificate")
    with pytest.raises(UnreachableError, match="self-signed"):
        await gateway.chat("m", "Hello")
    assert chat_route.call_count == 1


async def test_pace_applies_across_models_and_beyond_deadline(clock):
    client, request_times = make_scripted_client(
        clock, (make_success() for _ in range(12)), pace="2/second; 4/minute", deadline=10
    )
    await asyncio.gather(*(client.chat(f"model-{index % 2}", "Hello") for index in range(12)))
    assert [round(sent_at) for sent_at in request_times] == [0, 0, 1, 1, 61, 61, 62, 62, 122, 122, 123, 123]


@pytest.mark.parametrize(
    "setting",
    [{"deadline": -1}, {"max_attempts": 0}, {"initial_backoff": 0}, {"pace": "fast"}, {"pace": "0/second"}],
)
def test_invalid_setting_is_rejected_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        RetryPolicy(**setting)


def test_overflowing_reset_header_is_ignored():
    headers = {"x-ratelimit-limit": "9", "x-ratelimit-remaining": "0", "x-ratelimit-reset": "9" * 400 + "h"}
    assert parse_rate_limit_windows(headers) == {}
