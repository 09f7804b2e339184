"""Reading and parsing request bodies."""

import asyncio
import json
from itertools import repeat

import pytest

from tests.support.formats import CHAT_PATH, make_chat_request, make_completion, make_prompt

LIMITS = {"default_user": {"tpm": 20_000}}
SMALL_BODY_CONFIG = {"max_body_bytes": 1000}


def make_unparsable_bodies(prompt):
    text = json.dumps(make_chat_request(prompt))
    return {
        "truncated": text.encode()[:-1],
        "BOM": text.encode("utf-8-sig"),
        "UTF-16": text.encode("utf-16"),
        "NaN": json.dumps(make_chat_request(prompt, temperature=float("nan"))).encode(),
        "array": f"[{text}]".encode(),
    }


parametrize_unparsable = pytest.mark.parametrize("kind", list(make_unparsable_bodies("")))


async def test_app_receives_chunked_body_byte_for_byte(make_gateway, model):
    chunks = [b'{ "model" : "m",', b"", b' "n": 1.0, "x": "\\u00e9', b'"}\n']
    await make_gateway(LIMITS).request(CHAT_PATH, iter(chunks))
    assert model.last_request.body == b"".join(chunks)


@pytest.mark.parametrize(("size", "status"), [(1000, 200), (1001, 413)])
async def test_max_body_bytes_is_inclusive_limit(make_gateway, size, status):
    assert (
        await make_gateway(top_level=SMALL_BODY_CONFIG).request(CHAT_PATH, b"{}".ljust(size))
    ).status == status


@pytest.mark.parametrize(("headers", "max_chunks"), [({"content-length": "10000000"}, 1), ({}, 11)])
async def test_oversized_body_gets_413_before_it_is_fully_read(make_gateway, model, headers, max_chunks):
    gateway = make_gateway({"service": {"qpm": 1}}, top_level=SMALL_BODY_CONFIG)
    response = await gateway.request(CHAT_PATH, repeat(b"x" * 100, 100_000), headers=headers)
    assert (response.status, model.request_count) == (413, 0)
    assert response.read_chunk_count <= max_chunks
    assert "1,000" in response.error["message"]
    assert await gateway.count_admitted(1) == 1


async def test_default_body_limit_is_64_mib(make_gateway):
    response = await make_gateway().request(CHAT_PATH, repeat(b"x" * 2**20, 1000))
    assert (response.status, response.read_chunk_count) == (413, 65)


async def test_disconnect_during_upload_consumes_no_quota(make_gateway, model):
    def generate_chunks():
        yield b'{"model"'
        request.disconnect()
        yield b': "m"}'

    gateway = make_gateway({"service": {"qpm": 1}})
    request = gateway.request(CHAT_PATH, generate_chunks())
    await request
    assert (model.request_count, await gateway.count_admitted(1)) == (0, 1)


@parametrize_unparsable
async def test_unparsable_body_is_held_by_size_and_settled_by_usage(make_gateway, model, kind):
    gateway, body = make_gateway(LIMITS), make_unparsable_bodies(make_prompt(4000))[kind]
    model.enqueue_responses(make_completion(70, 7).with_prefix(release := asyncio.Event()))
    request = await gateway.start_request(gateway.request(CHAT_PATH, body))
    assert await gateway.get_used_tokens() >= 4000
    release.set()
    await request
    assert (model.last_request.body, await gateway.get_used_tokens()) == (body, 77)


@parametrize_unparsable
async def test_oversized_unparsable_body_is_denied(make_gateway, kind):
    response = await make_gateway(LIMITS).request(
        CHAT_PATH, make_unparsable_bodies(make_prompt(100_000))[kind]
    )
    assert response.error["code"] == "request_too_large"


@parametrize_unparsable
async def test_unparsable_body_gets_400_when_model_selects_service(make_gateway, model, kind):
    response = await make_gateway(models=["llama-4"]).request(CHAT_PATH, make_unparsable_bodies("Hi")[kind])
    assert (response.status, response.error["type"], model.request_count) == (400, "invalid_request_error", 0)


@pytest.mark.parametrize(("route", "status"), [(["paid", "app"], 200), (["paid"], 400)])
async def test_unparsable_body_is_routed_only_to_wrapped_app(make_gateway, upstream, route, status):
    gateway = make_gateway(route=route, endpoints={"paid": {"url": upstream.url}})
    for body in [b"", *make_unparsable_bodies("Hi").values()]:
        assert (await gateway.request(CHAT_PATH, body)).status == status
    assert upstream.request_count == 0


@pytest.mark.parametrize(
    "value", [None, True, -1, 1e308, 10**30, "x", "nan", "1e999", [], [[1]], {"a": 1}], ids=repr
)
async def test_field_of_wrong_type_is_forwarded_to_app(make_gateway, model, value):
    gateway = make_gateway(LIMITS, hold="max_tokens", endpoints={"app": {"ask_usage": True, "tpm": 50_000}})
    field_names = (
        "model stream stream_options max_tokens max_output_tokens n best_of prompt messages conversation"
    )
    for path in (CHAT_PATH, "/v1/responses", "/v1/messages", "/v1beta/models/g:generateContent"):
        for name in [*field_names.split(), "previous_response_id", "generationConfig"]:
            gateway.clock.advance(61)
            response = await gateway.request(path, make_chat_request(**{"stream": True, name: value}))
            assert response.status == 200, (path, name)
