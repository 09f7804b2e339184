"""The retry transports for httpx2, which the openai, anthropic and mcp packages use.

Set `max_retries=0` on an openai or anthropic client, or its retries and these multiply.
"""

from gateway_client._transport import AsyncRetryMixin, RetryMixin

try:
    import httpx2
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "gateway_client.httpx2 needs the httpx2 package: run `pip install httpx2`. "
        "For an httpx client, use gateway_client.RetryTransport.",
        name="httpx2",
    ) from error

__all__ = ["AsyncRetryTransport", "RetryTransport"]


class RetryTransport(RetryMixin[httpx2.BaseTransport], httpx2.BaseTransport):
    """A retrying transport for `httpx2.Client`. When retries are exhausted, it returns the last 429."""

    _library = httpx2
    _base_transport_class = httpx2.BaseTransport
    _default_transport_class = httpx2.HTTPTransport


class AsyncRetryTransport(AsyncRetryMixin[httpx2.AsyncBaseTransport], httpx2.AsyncBaseTransport):
    """A retrying transport for `httpx2.AsyncClient`. When retries are exhausted, it returns the last 429."""

    _library = httpx2
    _base_transport_class = httpx2.AsyncBaseTransport
    _default_transport_class = httpx2.AsyncHTTPTransport
