"""Builders of requests, responses and server-sent events in the providers' wire formats."""

import json

from tests.support.model import ScriptedResponse

CHAT_PATH = "/v1/chat/completions"
DONE_EVENT = b"data: [DONE]\n\n"


def make_prompt(tokens):
    """Return text of about `tokens` tokens, at four bytes per token."""
    return "the " * tokens


def make_chat_request(prompt="Hello", **fields):
    return {"model": "llama-4", "messages": [{"role": "user", "content": prompt}], **fields}


def make_json_response(value, status=200):
    return ScriptedResponse([json.dumps(value).encode()], status)


def make_error_response(status, headers=None):
    return make_json_response({"error": {"message": f"scripted {status}"}}, status).with_headers(
        headers or {}
    )


def make_event(data, name=None):
    return (f"event: {name}\n" if name else "").encode() + f"data: {json.dumps(data)}\n\n".encode()


def make_stream(*parts):
    return ScriptedResponse(parts, headers={"content-type": "text/event-stream"})


def make_chat_usage(input_tokens, output_tokens, cached=0):
    return {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def make_chat_response(text="Hi", **fields):
    """Return a chat completion, without usage unless `fields` contains `usage`."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return make_json_response(
        {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice], **fields}
    )


def make_completion(input_tokens=2, output_tokens=8, cached=0, text="Hi"):
    return make_chat_response(text, usage=make_chat_usage(input_tokens, output_tokens, cached))


def make_delta(text, usage=None):
    return make_event(
        {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": {"content": text}}], "usage": usage}
    )


def make_usage_chunk(input_tokens, output_tokens, cached=0):
    return make_event(
        {"id": "chatcmpl-1", "choices": [], "usage": make_chat_usage(input_tokens, output_tokens, cached)}
    )


def make_chat_stream(input_tokens=2, output_tokens=8, cached=0):
    return make_stream(
        make_delta("Hi"),
        make_delta(" there"),
        make_usage_chunk(input_tokens, output_tokens, cached),
        DONE_EVENT,
    )
