"""`report_usage`, with which a handler reports the tokens that its request used."""

import anthropic.types
import openai.types
import openai.types.responses
import pytest
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from gateway_middleware import report_usage
from tests.support.formats import CHAT_PATH, make_chat_usage, make_json_response
from tests.support.gateway import GatewayHarness, make_chat_config

LIMITS = {"default_user": {"tpm": 20_000}}
WEIGHTED_ENDPOINTS = {"app": {"tpm": 20_000, "output_weight": 8, "cached_weight": 0}}


def wrap_handler(handle_request, limits=LIMITS, **service):
    async def app(scope, receive, send):
        await (handle_request(Request(scope, receive)) or JSONResponse({"answer": 42}))(scope, receive, send)

    return GatewayHarness(make_chat_config(limits, paths=["/ask", CHAT_PATH], **service), model=app)


async def measure_charged_tokens(handle_request, *args, **service):
    gateway = wrap_handler(handle_request, *args, **service)
    assert (await gateway.request("/ask", {})).complete
    return await gateway.get_used_tokens()


async def test_multiple_reports_are_summed():
    def handle_request(request):
        report_usage(request, input_tokens=700, output_tokens=50, cached_tokens=400)
        report_usage(request, input_tokens=30, output_tokens=3)

    assert await measure_charged_tokens(handle_request) == 783
    assert await measure_charged_tokens(handle_request, {}, endpoints=WEIGHTED_ENDPOINTS) == 330 + 53 * 8


async def test_zero_report_is_charged_zero_tokens():
    assert (
        await measure_charged_tokens(lambda request: report_usage(request, input_tokens=0, output_tokens=0))
        == 0
    )


@pytest.mark.parametrize(
    "usage",
    [
        openai.types.CompletionUsage(**make_chat_usage(700, 50, 400)),
        openai.types.responses.ResponseUsage.model_construct(
            input_tokens=700, output_tokens=50, input_tokens_details={"cached_tokens": 400}
        ),
        anthropic.types.Usage(
            input_tokens=200, cache_creation_input_tokens=100, cache_read_input_tokens=400, output_tokens=50
        ),
        make_chat_usage(700, 50, 400),
    ],
    ids=["openai chat", "openai responses", "anthropic", "dict"],
)
async def test_sdk_usage_object_is_accepted(usage):
    assert await measure_charged_tokens(lambda request: report_usage(request, usage)) == 750
    assert (
        await measure_charged_tokens(
            lambda request: report_usage(request, usage), {}, endpoints=WEIGHTED_ENDPOINTS
        )
        == 300 + 50 * 8
    )


async def test_usage_in_both_report_and_response_is_charged_once():
    def handle_request(request):
        report_usage(request, make_chat_usage(700, 50))
        return JSONResponse({"usage": make_chat_usage(700, 50)})

    assert await measure_charged_tokens(handle_request) == 750


async def test_report_at_end_of_stream_is_charged():
    def handle_request(request):
        async def generate_chunks():
            yield "Hi"
            report_usage(request, input_tokens=700, output_tokens=50)

        return StreamingResponse(generate_chunks())

    assert await measure_charged_tokens(handle_request) == 750


@pytest.mark.parametrize("immediate_tokens", [0, 100])
async def test_report_from_background_task_is_charged(immediate_tokens):
    def handle_request(request):
        if immediate_tokens:
            report_usage(request, input_tokens=immediate_tokens)
        background_task = BackgroundTask(report_usage, request, input_tokens=5000, output_tokens=50)
        return JSONResponse({"answer": 42}, background=background_task)

    assert await measure_charged_tokens(handle_request) == 5050 + immediate_tokens


async def test_report_is_charged_when_handler_raises():
    def handle_request(request):
        report_usage(request, input_tokens=700, output_tokens=50)
        raise LookupError

    gateway = wrap_handler(handle_request)
    with pytest.raises(LookupError):
        await gateway.request("/ask", {})
    assert await gateway.get_used_tokens() == 750


async def test_reports_update_learned_hold_of_custom_path():
    gateway = wrap_handler(lambda request: report_usage(request, input_tokens=2500, output_tokens=500))
    await gateway.request("/ask", {})
    assert (await gateway.request("/ask", {})).get_remaining("tokens") == 20_000 - 3000 - 3000


async def test_report_on_unmatched_path_is_ignored():
    gateway = wrap_handler(lambda request: report_usage(request, input_tokens=700, output_tokens=50))
    assert (await gateway.request("/other", {})).status == 200
    assert await gateway.get_used_tokens() == 0


@pytest.mark.parametrize(
    "arguments", [{"input_tokens": -1}, {"output_tokens": "5"}, {"cached_tokens": 1}, {"usage": object()}]
)
def test_invalid_report_raises(arguments):
    with pytest.raises((ValueError, TypeError), match=r"(?i)token"):
        report_usage(Request({"type": "http"}), **arguments)


async def test_late_report_replaces_estimate_and_clears_its_debt(make_gateway, model):
    gateway = make_gateway({"default_user": {"tpm": 10_000}}, paths=["/ask", "/v1/chat/completions"])
    model.enqueue_responses(make_json_response({"answer": "word " * 40_000}))
    await gateway.request("/ask", {})
    scope = model.last_request.scope
    assert await gateway.get_used_tokens() > 40_000
    report_usage(Request(scope), input_tokens=60, output_tokens=40)
    assert await gateway.get_used_tokens() == 100
