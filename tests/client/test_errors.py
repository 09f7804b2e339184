import pickle

import httpx
import pytest

import gateway_client as gc
from tests.client.responses import URL, make_denial


@pytest.mark.parametrize(
    ("status", "error_class"),
    [
        (400, gc.InvalidRequestError),
        (401, gc.AuthenticationError),
        (403, gc.PermissionDeniedError),
        (404, gc.NotFoundError),
        (409, gc.ConflictError),
        (418, gc.StatusError),
        (422, gc.InvalidRequestError),
        (502, gc.ServerError),
    ],
)
async def test_status_maps_to_error_class(gateway, chat_route, status, error_class):
    chat_route.respond(status, json={"error": {"code": "why", "message": "Because."}})
    with pytest.raises(gc.GatewayError, match="Because") as exc_info:
        await gateway.chat("m", "Hello")
    assert (type(exc_info.value), exc_info.value.status_code, exc_info.value.code) == (
        error_class,
        status,
        "why",
    )
    assert chat_route.call_count == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"error": "Plain words"}', "Plain words"),
        (b'{"detail": "From FastAPI"}', "From FastAPI"),
        (b'{"error": {"code": 400, "limit": "lots", "message": "Odd types"}}', "Odd types"),
        (b"<h1>Bad \xff</h1>", "<h1>Bad"),
        (b"", "Bad Request"),
    ],
)
async def test_foreign_error_body_provides_message(gateway, chat_route, body, message):
    chat_route.respond(400, content=body)
    with pytest.raises(gc.InvalidRequestError, match=f"^{message}"):
        await gateway.chat("m", "Hello")


async def test_redirect_is_reported_and_not_followed(gateway, chat_route):
    chat_route.respond(307, headers={"location": "/elsewhere"})
    with pytest.raises(gc.StatusError, match="/elsewhere"):
        await gateway.chat("m", "Hello")


@pytest.mark.parametrize(
    ("httpx_error", "error_class"),
    [
        (httpx.ConnectError, gc.UnreachableError),
        (httpx.ConnectTimeout, gc.UnreachableError),
        (httpx.ReadTimeout, gc.ReplyTimeoutError),
        (httpx.RemoteProtocolError, gc.TransportError),
    ],
)
async def test_httpx_exception_maps_to_error_class(gateway, chat_route, httpx_error, error_class):
    chat_route.side_effect = httpx_error
    with pytest.raises(gc.TransportError) as exc_info:
        await gateway.chat("m", "Hello")
    assert type(exc_info.value) is error_class
    assert isinstance(exc_info.value.__cause__, httpx_error)


def test_rate_limit_error_describes_limit_and_is_picklable(chat_route):
    chat_route.return_value = make_denial({"retry-after": "3600"})
    with pytest.raises(gc.RateLimitError) as exc_info:
        gc.GatewayClient(URL).chat("m", "Hello")
    for error in (exc_info.value, pickle.loads(pickle.dumps(exc_info.value))):
        assert (error.code, error.level, error.dimension) == ("rate_limit_exceeded", "user", "tokens")
        assert (error.limit, error.retry_after, error.status_code) == (20000, 3600, 429)
        assert error.headers["retry-after"] == "3600"
        assert "19,400 of 20,000" in str(error)


@pytest.mark.parametrize("name", [name for name in gc.__all__ if name.endswith("Error")])
def test_every_error_is_picklable_gateway_error(name):
    unpickled = pickle.loads(pickle.dumps(getattr(gc, name)("Oops")))
    assert isinstance(unpickled, gc.GatewayError)
    assert (type(unpickled).__name__, str(unpickled)) == (name, "Oops")
