"""Token estimates for holds, and for charges when a response reports no usage."""

import json

import pytest

from tests.support.formats import (
    CHAT_PATH,
    make_chat_request,
    make_completion,
    make_delta,
    make_event,
    make_json_response,
    make_prompt,
    make_stream,
)

LIMITS = {"default_user": {"tpm": 10_000}}
HUGE_PROMPT = make_prompt(50_000)


@pytest.mark.parametrize(
    "body",
    [
        make_chat_request(HUGE_PROMPT, user=("\\u" * 25 + " ") * 16_000),
        make_chat_request(tools=[{"description": "-" * 900 + HUGE_PROMPT}]),
        make_chat_request(tools=[{"data": "-" * 900 + HUGE_PROMPT}]),
        make_chat_request("data:text/plain;base64," + HUGE_PROMPT.replace(" ", "_")),
    ],
    ids=["escaped backslashes", "description", "data", "content"],
)
async def test_disguised_text_is_not_underestimated(make_gateway, body):
    assert (await make_gateway(LIMITS).request(CHAT_PATH, body)).error["code"] == "request_too_large"


@pytest.mark.parametrize(
    "embedding_input",
    ["data:image/png;base64," + "QUJD" * 1_000_000, [100_000 + index for index in range(9500)]],
    ids=["image", "ids"],
)
async def test_image_and_token_id_embedding_inputs_are_not_overestimated(make_gateway, embedding_input):
    assert (
        await make_gateway(LIMITS).request("/v1/embeddings", {"model": "m", "input": embedding_input})
    ).status == 200


async def test_hidden_input_tokens_do_not_starve_later_requests(make_gateway, model, clock):
    gateway = make_gateway({"service": {"tpm": 100_000}})
    for _ in range(3):
        model.enqueue_responses(make_completion(96_000, 10))
        assert await gateway.count_admitted(1) == 1
        clock.advance(60)
    await gateway.consume_tokens(6000, "bob")
    assert await gateway.count_admitted(5) == 5


async def test_hidden_input_tokens_do_not_inflate_estimate_for_other_principal(make_gateway, model):
    gateway = make_gateway({"default_user": {"tpm": 100_000}})
    model.enqueue_responses(make_completion(96_000, 10), make_stream(make_delta("Hi")))
    await gateway.chat("alice")
    await gateway.chat("bob", stream=True)
    assert await gateway.get_used_tokens("bob") < 50


async def test_error_only_stream_is_not_charged_and_does_not_update_statistics(make_gateway, model):
    gateway = make_gateway(LIMITS)
    model.enqueue_responses(make_stream(make_event({"error": {"message": "overloaded"}})))
    await gateway.chat(prompt=make_prompt(4000), stream=True)
    assert await gateway.get_used_tokens() == 0
    assert int((await gateway.chat()).headers["x-ratelimit-remaining-tokens"]) < 9000


async def test_plain_text_stream_on_custom_path_is_charged_by_length(make_gateway, model):
    gateway = make_gateway(LIMITS, paths=["/ask", CHAT_PATH])
    model.enqueue_responses(make_stream(*[b"data: word\n\n"] * 300))
    await gateway.request("/ask", {})
    assert await gateway.get_used_tokens() == 300


async def test_get_of_stored_object_is_not_charged_its_usage(make_gateway, model):
    gateway = make_gateway(LIMITS, paths=["/v1/*"])
    model.enqueue_responses(make_json_response({"usage": {"prompt_tokens": 4000, "completion_tokens": 1000}}))
    await gateway.request("/v1/threads/t/runs/r", method="GET")
    assert await gateway.get_used_tokens() == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
async def test_non_utf8_json_on_wildcard_path_is_rejected(make_gateway, encoding):
    gateway = make_gateway(paths=["/v1/*"], models=["small"])
    response = await gateway.request("/v1/rerank", json.dumps({"model": "big"}).encode(encoding))
    assert response.error["code"] == "invalid_json"
    assert (await gateway.request("/v1/files", b"--boundary\r\n")).status == 200
