"""`gateway serve` in front of real model servers. Each runs only if its environment variable is set:

    python -m venv /tmp/serving && /tmp/serving/bin/pip install torch "transformers[serving]" pillow requests
    TRANSFORMERS=/tmp/serving/bin/transformers pytest tests/real_model

The model, of 270 MB, is downloaded on the first run. For llama.cpp, supply the same model as a GGUF file:

    LLAMA_SERVER=llama-server LLAMA_ARG_MODEL=smollm2.gguf pytest tests/real_model
"""

import os
import subprocess
from contextlib import suppress

import httpx
import openai
import pytest

from tests.server.process import ServeProcess
from tests.support.formats import CHAT_PATH, make_chat_request, make_prompt
from tests.support.gateway import make_auth_headers
from tests.support.redis import find_free_port, poll_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER_ARGUMENTS = {
    "TRANSFORMERS": ["serve", MODEL, "--device", "cpu", "--dtype", "float32"],
    "LLAMA_SERVER": ["--alias", MODEL, "--ctx-size", "1024", "--parallel", "1", "--threads", "1"],
}
PROMPT = "Name three rivers, s'il vous plaît."
OPERATIONS = {
    "chat": lambda client, **options: client.chat.completions.create(
        messages=[{"role": "user", "content": PROMPT}], max_tokens=12, temperature=0, **options
    ),
    "completions": lambda client, **options: client.completions.create(
        prompt=PROMPT, max_tokens=12, temperature=0, **options
    ),
    "responses": lambda client, **options: client.responses.create(
        input=PROMPT, max_output_tokens=12, temperature=0, **options
    ),
}
CONFIG = """
keys.alice.key = "alice-key"
[services.chat]
models = ["smol"]
route = ["cpu"]
limits.default_user.tokens = "5000/59 minutes"
[endpoints.cpu]
url = "{url}/v1"
model = "{model}"
"""


@pytest.fixture(scope="module", params=SERVER_ARGUMENTS)
def model_url(request):
    if not (program := os.environ.get(request.param)):
        pytest.skip(f"set {request.param} to the path of the server executable")
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen(
        [program, *SERVER_ARGUMENTS[request.param], "--host", "127.0.0.1", "--port", str(port)]
    )

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    try:
        poll_until(is_ready, timeout=600)
        yield url
    finally:
        process.terminate()
        process.wait()


def generate_text(url, operation, **options):
    """Run `operation` at `url`. Return its text, and `(input_tokens, output_tokens)` or None."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="alice-key", max_retries=0) as client:
        response = OPERATIONS[operation](client, **options)
        chunks = list(response) if options["stream"] else [response]
    if operation == "responses":
        final_response = getattr(chunks[-1], "response", chunks[-1])
        return final_response.output_text, (
            final_response.usage.input_tokens,
            final_response.usage.output_tokens,
        )
    choices = [choice.model_dump() for chunk in chunks for choice in chunk.choices]
    fragments = [
        choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
        for choice in choices
    ]
    usage = chunks[-1].usage
    return "".join(filter(None, fragments)), usage and (usage.prompt_tokens, usage.completion_tokens)


@pytest.mark.parametrize(
    ("operation", "stream", "expects_usage"),
    [
        *((operation, stream, True) for operation in OPERATIONS for stream in (False, True)),
        ("chat", True, False),
        ("completions", True, False),
    ],
)
def test_charged_tokens_equal_usage_reported_by_model_server(
    model_url, tmp_path, no_proxy, operation, stream, expects_usage
):
    usage_options = {"stream_options": {"include_usage": True}} if stream and operation != "responses" else {}
    text, reported_usage = generate_text(model_url, operation, model=MODEL, stream=stream, **usage_options)
    assert text
    assert min(reported_usage) > 0
    # llama.cpp puts a completion's usage in its last text chunk, even without `include_usage`.
    allowed_usages = (
        [reported_usage]
        if expects_usage
        else [None, generate_text(model_url, operation, model=MODEL, stream=stream)[1]]
    )

    with ServeProcess(tmp_path, CONFIG.format(url=model_url, model=MODEL)) as gateway:
        gateway.wait_until_ready()
        proxied_result = generate_text(
            gateway.url, operation, model="smol", stream=stream, **(usage_options if expects_usage else {})
        )
        assert proxied_result in [(text, usage) for usage in allowed_usages]

        oversized_request = make_chat_request(make_prompt(50_000), model="smol")
        denial = httpx.post(
            gateway.url + CHAT_PATH, json=oversized_request, headers=make_auth_headers("alice")
        )
        assert denial.json()["error"]["used"] == sum(reported_usage)
        assert (
            gateway.access_log[0]["input_tokens"],
            gateway.access_log[0]["output_tokens"],
        ) == reported_usage
