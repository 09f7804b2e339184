"""A mock provider with complete OpenAI and Anthropic responses. Each reports a usage of `TOKENS`."""

from tests.support.formats import DONE_EVENT, make_chat_usage, make_event, make_json_response, make_stream

TOKENS = 48
WORDS = ("Grüß ", "dich")
TEXT = "".join(WORDS)


def build_response(request):
    """Return the `ScriptedResponse` for the `ReceivedRequest` `request`."""
    if request.path.endswith("/embeddings"):
        vector = {"object": "embedding", "index": 0, "embedding": [0.25, -0.5]}
        usage = {"prompt_tokens": TOKENS, "total_tokens": TOKENS}
        return make_json_response({"object": "list", "model": "llama-4", "data": [vector], "usage": usage})
    operation = request.path.rpartition("/")[2]
    return {
        "completions": _build_chat_completion,
        "responses": _build_responses_result,
        "messages": _build_anthropic_message,
    }[operation](request.json)


def _build_chat_completion(body):
    common_fields, usage = (
        {"id": "chatcmpl-1", "created": 1, "model": "llama-4"},
        make_chat_usage(41, 7, cached=16),
    )
    if not body.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
        return make_json_response(
            {**common_fields, "object": "chat.completion", "choices": [choice], "usage": usage}
        )
    include_usage = body.get("stream_options", {}).get("include_usage")
    common_fields = {
        **common_fields,
        "object": "chat.completion.chunk",
        **({"usage": None} if include_usage else {}),
    }
    deltas = [{"role": "assistant"}, *({"content": word} for word in WORDS), {}]
    chunks = [
        {
            **common_fields,
            "choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}],
        }
        for delta in deltas
    ]
    if include_usage:
        chunks.append({**common_fields, "choices": [], "usage": usage})
    return make_stream(*map(make_event, chunks), DONE_EVENT)


def _build_responses_result(body):
    part = {"type": "output_text", "text": TEXT, "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]}
    usage = {"input_tokens": 41, "output_tokens": 7, "total_tokens": TOKENS}
    common_fields = {"id": "resp_1", "object": "response", "created_at": 1, "model": "llama-4"}
    completed = {**common_fields, "status": "completed", "output": [item], "usage": usage}
    if not body.get("stream"):
        return make_json_response(completed)
    position = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    return _make_named_event_stream(
        {
            "type": "response.created",
            "response": {**common_fields, "status": "in_progress", "output": [], "usage": None},
        },
        *({"type": "response.output_text.delta", **position, "delta": word} for word in WORDS),
        {"type": "response.completed", "response": completed},
    )


def _build_anthropic_message(body):
    usage = {"input_tokens": 25, "cache_read_input_tokens": 16, "output_tokens": 7}
    common_fields = {"id": "msg_1", "type": "message", "role": "assistant", "model": "llama-4"}
    if not body.get("stream"):
        content = [{"type": "text", "text": TEXT}]
        return make_json_response(
            {**common_fields, "content": content, "stop_reason": "end_turn", "usage": usage}
        )
    return _make_named_event_stream(
        {
            "type": "message_start",
            "message": {**common_fields, "content": [], "usage": {**usage, "output_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "ping"},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}
            for word in WORDS
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    )


def _make_named_event_stream(*events):
    return make_stream(*(make_event(event, event["type"]) for event in events))
