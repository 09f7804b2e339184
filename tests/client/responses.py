"""Responses for a mock server."""

import json

import httpx

URL = "http://127.0.0.1:9"
USAGE = {"prompt_tokens": 12, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
COMPLETION = {
    "id": "chat-1",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}],
    "usage": USAGE,
}
DENIAL_BODY = {
    "type": "error",
    "error": {
        "type": "rate_limit_error",
        "code": "rate_limit_exceeded",
        "param": None,
        "message": "User 'alice' has used 19,400 of 20,000 tokens per minute on 'chat'.",
        "level": "user",
        "dimension": "tokens",
        "limit": 20000,
        "used": 19400,
        "retry_after": 12.3,
    },
}
RETRY_AFTER_1_MS = {"retry-after-ms": "1"}
DONE_EVENT = b"data: [DONE]\n\n"


def make_success(headers=None):
    return httpx.Response(200, json=COMPLETION, headers=headers)


def make_denial(headers=RETRY_AFTER_1_MS):
    return httpx.Response(429, json=DENIAL_BODY, headers=headers)


def make_event(document):
    return f"data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def make_delta(finish_reason=None, **fields):
    return make_event(
        {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}], "usage": None}
    )


class ChunkedBody(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body that yields `chunks`, and raises any chunk that is an exception."""

    def __init__(self, *chunks):
        self.chunks = chunks
        self.closed = False

    def __iter__(self):
        for chunk in self.chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    async def __aiter__(self):
        for chunk in self:
            yield chunk

    def close(self):
        self.closed = True

    async def aclose(self):
        self.close()


def make_stream_response(*chunks):
    headers = {"content-type": "text/event-stream", "x-gateway-endpoint": "shared"}
    return httpx.Response(200, headers=headers, stream=ChunkedBody(*chunks))
