"""The client: retry and rate limit headers, and chat stream events."""

from itertools import cycle
from math import inf

from fuzz.targets import register_target, split_into_chunks
from fuzz.targets.responses import STREAMS
from gateway_client import InvalidReplyError, StreamError
from gateway_client.resources.chat_stream import StreamAccumulator
from gateway_client.retry.headers import parse_rate_limit_windows, parse_retry_after
from tests.support.formats import make_event

_HEADERS = ("retry-after", "x-ratelimit-reset-tokens", "date", "retry-after-ms")


@register_target(
    b"1.5|6m0.5s", b"Wed, 21 Oct 2026 07:28:00 GMT|2027-01-01T00:00:00+01:00|21 Oct 26 07:00 -0100|20", b"|#h"
)
def parse_retry_headers(data):
    """Check that every delay is finite and non-negative. `#` expands to 200 digits."""
    values = data.decode("latin-1").replace("#", "9" * 200).split("|")
    headers = {"x-ratelimit-limit-tokens": "9", "x-ratelimit-remaining-tokens": "0"}
    headers.update(zip(cycle(_HEADERS), values))
    for delay in (
        parse_retry_after(headers) or 0,
        *(window.reset for window in parse_rate_limit_windows(headers).values()),
    ):
        assert 0 <= delay < inf


@register_target(
    *STREAMS, make_event({"choices": [{"delta": {"tool_calls": [{"function": {"arguments": "{"}}]}}]})
)
def accumulate_stream(data):
    """Check that chunk boundaries do not change the result, and that only client errors are raised."""

    def read_stream(chunks):
        accumulator, error_message = StreamAccumulator(), None
        try:
            for chunk in chunks:
                list(accumulator._feed_bytes(chunk))
            accumulator._check_complete()
        except (StreamError, InvalidReplyError) as error:
            error_message = str(error)
        return accumulator.text, accumulator.usage, accumulator.tool_calls, error_message

    assert read_stream(split_into_chunks(data)) == read_stream([data])
