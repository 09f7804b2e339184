"""Provider URL schemes, API key headers and retry hints, and the proxy and CA environment variables."""

import os
import socket
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from gateway_middleware import ConfigError
from tests.support.formats import (
    CHAT_PATH,
    make_chat_request,
    make_completion,
    make_error_response,
    make_json_response,
)
from tests.support.model import MockModel, ScriptedResponse
from tests.support.programs import require_program
from tests.support.redis import find_free_port, poll_until

API_KEY = "sk-operator-key"
AZURE_TARGET = "/openai/deployments/llama-4/chat/completions?api-version=2025-04-01-preview"
DATABRICKS_PATH = "/serving-endpoints/llama-4/invocations"
GEMINI_PATH = "/v1beta/models/llama-4:generateContent"
VERSION_QUERY = "?api-version=2024-06-01"


@pytest.fixture
def make_proxy(make_gateway, upstream):
    def build_gateway(provider="openai", base_path="/v1", route=("paid",), service=None, **endpoint):
        paid_endpoint = {
            "url": upstream.url + base_path,
            "provider": provider,
            "api_key": API_KEY,
            **endpoint,
        }
        return make_gateway(route=route, endpoints={"paid": paid_endpoint}, **(service or {}))

    return build_gateway


def post_request(gateway, target, body=None, **options):
    """Return a request to `target`. The default body names the model unless the path does."""
    path, _, query = target.partition("?")
    body = body or ({"messages": []} if "llama-4" in path else make_chat_request())
    return gateway.request(path, body, query=query, **options)


def get_target(request):
    return request.scope["raw_path"].decode() + (f"?{request.query}" if request.query else "")


@pytest.mark.parametrize(
    ("provider", "base_path", "client_target", "expected", "model"),
    [
        ("openai", "/v1", AZURE_TARGET, CHAT_PATH, "llama-4"),
        ("openai", "/v1/", DATABRICKS_PATH, CHAT_PATH, "llama-4"),
        ("openai", "/v1", "/serving-endpoints/chat/completions", CHAT_PATH, "llama-4"),
        ("openai", "/v1", f"/openai/responses{VERSION_QUERY}", "/v1/responses", "llama-4"),
        ("openai", "/v1?tenant=a", f"{CHAT_PATH}?tenant=b", f"{CHAT_PATH}?tenant=a", "llama-4"),
        ("azure", "", CHAT_PATH, "/openai/v1/chat/completions", "llama-4"),
        ("azure", "", AZURE_TARGET, AZURE_TARGET, "llama-4"),
        ("azure", "/openai/v1", AZURE_TARGET, "/openai/v1/chat/completions", "llama-4"),
        ("azure", "/openai/v1", DATABRICKS_PATH, "/openai/v1/chat/completions", "llama-4"),
        (
            "azure",
            "",
            "/responses?api-version=preview",
            "/openai/v1/responses?api-version=preview",
            "llama-4",
        ),
        (
            "azure",
            VERSION_QUERY,
            CHAT_PATH,
            f"/openai/deployments/llama-4/chat/completions{VERSION_QUERY}",
            "llama-4",
        ),
        (
            "azure",
            VERSION_QUERY,
            AZURE_TARGET,
            f"/openai/deployments/llama-4/chat/completions{VERSION_QUERY}",
            "llama-4",
        ),
        ("azure", f"/openai{VERSION_QUERY}", "/v1/responses", f"/openai/responses{VERSION_QUERY}", "llama-4"),
        (
            "azure",
            f"/apim{VERSION_QUERY}",
            "/embeddings",
            f"/apim/openai/deployments/llama-4/embeddings{VERSION_QUERY}",
            "llama-4",
        ),
        (
            "azure",
            f"/openai/deployments/d{VERSION_QUERY}",
            CHAT_PATH,
            f"/openai/deployments/d/chat/completions{VERSION_QUERY}",
            "d",
        ),
        (
            "azure",
            f"/openai/deployments/d{VERSION_QUERY}",
            "/v1/responses",
            f"/openai/responses{VERSION_QUERY}",
            "d",
        ),
        (
            "azure",
            "/openai/deployments/d",
            "/embeddings",
            "/openai/deployments/d/embeddings?api-version=2024-10-21",
            "d",
        ),
        ("azure", "/models", CHAT_PATH, "/models/chat/completions?api-version=2024-05-01-preview", "llama-4"),
        (
            "azure",
            f"/models{VERSION_QUERY}",
            CHAT_PATH,
            f"/models/chat/completions{VERSION_QUERY}",
            "llama-4",
        ),
        ("databricks", "", CHAT_PATH, "/serving-endpoints/chat/completions", "llama-4"),
        ("databricks", "", AZURE_TARGET, "/serving-endpoints/chat/completions", "llama-4"),
        ("databricks", "/serving-endpoints", DATABRICKS_PATH, DATABRICKS_PATH, None),
        (
            "databricks",
            "/serving-endpoints/e/invocations",
            CHAT_PATH,
            "/serving-endpoints/e/invocations",
            None,
        ),
        ("databricks", "/serving-endpoints/e/invocations", "/responses", "/serving-endpoints/responses", "e"),
        (
            "databricks",
            "/ai-gateway/mlflow/v1",
            DATABRICKS_PATH,
            "/ai-gateway/mlflow/v1/chat/completions",
            "llama-4",
        ),
        ("anthropic", "", "/v1/messages?beta=true", "/v1/messages?beta=true", "llama-4"),
        ("anthropic", "/anthropic/v1", "/v1/messages", "/anthropic/v1/messages", "llama-4"),
        ("gemini", "", f"{GEMINI_PATH}?key=alice-key&alt=sse", f"{GEMINI_PATH}?alt=sse", None),
        ("gemini", "/v1", GEMINI_PATH, "/v1/models/llama-4:generateContent", None),
    ],
)
async def test_request_target_is_translated_to_provider_url_scheme(
    make_proxy, upstream, provider, base_path, client_target, expected, model
):
    assert (await post_request(make_proxy(provider, base_path), client_target)).status == 200
    assert (get_target(upstream.last_request), upstream.last_request.json.get("model")) == (expected, model)


@pytest.mark.parametrize(
    ("provider", "base_path", "client_target", "model", "expected"),
    [
        (
            "azure",
            VERSION_QUERY,
            CHAT_PATH,
            "ptu",
            f"/openai/deployments/ptu/chat/completions{VERSION_QUERY}",
        ),
        ("databricks", "", DATABRICKS_PATH, "dbx", "/serving-endpoints/dbx/invocations"),
        ("gemini", "", GEMINI_PATH, "models/flash", "/v1beta/models/flash:generateContent"),
    ],
)
async def test_endpoint_model_is_substituted_into_path(
    make_proxy, upstream, provider, base_path, client_target, model, expected
):
    await post_request(make_proxy(provider, base_path, model=model), client_target)
    assert get_target(upstream.last_request) == expected


@pytest.mark.parametrize(
    ("body", "expected"), [({"prompt": "Hi"}, "/v1/completions"), ({"input": ["Hi"]}, "/v1/embeddings")]
)
async def test_invocation_is_mapped_to_operation_by_body(make_proxy, upstream, body, expected):
    await post_request(make_proxy(), DATABRICKS_PATH, body)
    assert (upstream.last_request.path, upstream.last_request.json) == (
        expected,
        {**body, "model": "llama-4"},
    )


@pytest.mark.parametrize(
    ("provider", "base_path", "client_target"),
    [
        ("azure", VERSION_QUERY, AZURE_TARGET),
        ("databricks", "", DATABRICKS_PATH),
        ("azure", VERSION_QUERY, CHAT_PATH),
        ("databricks", "", CHAT_PATH),
    ],
)
@pytest.mark.parametrize("route", [["vendor", "openai"], ["openai", "vendor"]], ids="-".join)
async def test_azure_and_databricks_overflow_to_and_from_openai_endpoint(
    make_gateway, upstream, provider, base_path, client_target, route
):
    endpoints = {
        "vendor": {"url": upstream.url + base_path, "provider": provider, "api_key": "vendor-key"},
        "openai": {"url": f"{upstream.url}/v1", "api_key": "openai-key", "model": "their-llama"},
    }
    upstream.enqueue_responses(make_error_response(429))
    response = await post_request(make_gateway(route=route, endpoints=endpoints), client_target)
    assert (response.status, response.endpoint, response.overflow) == (200, route[1], "upstream_429")
    requests_by_endpoint = dict(zip(route, upstream.requests, strict=True))
    assert (get_target(requests_by_endpoint["openai"]), requests_by_endpoint["openai"].json["model"]) == (
        CHAT_PATH,
        "their-llama",
    )
    assert requests_by_endpoint["vendor"].path.startswith(
        ("/openai/deployments/llama-4/", "/serving-endpoints/")
    )
    for name, request in requests_by_endpoint.items():
        keys = [value for value in request.headers.values() if value.endswith("-key")]
        assert [key.removeprefix("Bearer ") for key in keys] == [f"{name}-key"]


async def test_mixed_route_skips_endpoints_with_incompatible_format(make_gateway, upstream):
    endpoints = {name: {"url": upstream.url, "provider": name} for name in ("anthropic", "gemini", "openai")}
    gateway = make_gateway(route=list(endpoints), endpoints=endpoints)
    served_endpoints = [
        (await post_request(gateway, path)).endpoint for path in (CHAT_PATH, "/v1/messages", GEMINI_PATH)
    ]
    assert served_endpoints == ["openai", "anthropic", "gemini"]
    upstream.enqueue_responses(make_error_response(503))
    assert ((await post_request(gateway, "/v1/messages")).status, upstream.request_count) == (503, 4)


async def test_custom_path_does_not_duplicate_base_url_version(make_proxy, upstream):
    body = {"model": {"kind": "mine"}}
    await make_proxy(service={"paths": ["/v1/rerank"]}).request("/v1/rerank", body)
    assert (upstream.last_request.path, upstream.last_request.json) == ("/v1/rerank", body)


async def test_body_without_rewrites_is_forwarded_byte_for_byte(make_proxy, upstream):
    body = b'{ "model" : "llama-4",\n "messages": [] }'
    await make_proxy(model="llama-4").request(CHAT_PATH, body)
    assert upstream.last_request.body == body


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"model":"big","model":"small"}', b'{"model":"small"}'),
        (b'{"mod\\u0065l":"big","model":"small"}', b'{"model":"small"}'),
        (b'{"model":"small","MODEL":"big"}', b'{"model":"small"}'),
        (b'{"Model":"big"}', b"{}"),
    ],
)
async def test_duplicate_and_case_variant_model_keys_are_removed(make_proxy, upstream, body, expected):
    await make_proxy().request(CHAT_PATH, body)
    assert upstream.last_request.body == expected


@pytest.mark.parametrize(
    ("provider", "header"), [("openai", "x-client-request-id"), ("azure", "x-ms-client-request-id")]
)
async def test_request_id_is_copied_to_provider_header(make_proxy, upstream, provider, header):
    await post_request(make_proxy(provider), CHAT_PATH, headers={"x-request-id": "job-7"})
    assert (upstream.last_request.headers["x-request-id"], upstream.last_request.headers[header]) == (
        "job-7",
        "job-7",
    )


def make_openai_limit_headers(**windows):
    return {
        f"x-ratelimit-{field}-{dimension}": value
        for dimension, (remaining, reset) in windows.items()
        for field, value in (("limit", "1000"), ("remaining", str(remaining)), ("reset", reset))
    }


def make_anthropic_429(_):
    now = datetime.now(UTC)
    window = {"limit": "50", "remaining": "0", "reset": (now + timedelta(seconds=20)).isoformat()}
    return make_error_response(
        429, {f"anthropic-ratelimit-requests-{field}": value for field, value in window.items()}
    )


def with_content_length(scripted):
    """Add `content-length`, so that the body is sent together with the headers."""
    return scripted.with_headers({"content-length": str(len(scripted.body))})


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "19.5s"}
GEMINI_429 = make_json_response(
    {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": [RETRY_INFO]}}, 429
)
RETRY_AFTER_20_RESPONSES = {
    "azure": make_error_response(429, {"x-ms-retry-after-ms": "19500"}),
    "openai": make_error_response(
        429, make_openai_limit_headers(requests=(7, "6m0s"), tokens=(0, "19s500ms"))
    ),
    "anthropic": make_anthropic_429,
    "gemini": with_content_length(GEMINI_429),
    "gemini, compressed": with_content_length(GEMINI_429.with_gzip()),
    "databricks": with_content_length(
        make_json_response({"error": {"code": 429, "limit": 200, "retry_after": 20}}, 429)
    ),
    "retry-after takes precedence": make_error_response(
        429, {"retry-after": "20", **make_openai_limit_headers(tokens=(0, "55s"))}
    ),
    "invalid retry-after": make_error_response(
        429, {"retry-after": "-1", **make_openai_limit_headers(tokens=(0, "20s"))}
    ),
}


@pytest.mark.parametrize("scripted", RETRY_AFTER_20_RESPONSES.values(), ids=RETRY_AFTER_20_RESPONSES)
async def test_provider_retry_hint_is_translated_to_retry_after(make_proxy, upstream, scripted):
    upstream.enqueue_responses(scripted)
    response = await make_proxy().chat()
    assert (response.status, response.headers.getlist("retry-after")) == (429, ["20"])
    assert response.body == (scripted(None) if callable(scripted) else scripted).body


@pytest.mark.parametrize("scripted", RETRY_AFTER_20_RESPONSES.values(), ids=RETRY_AFTER_20_RESPONSES)
async def test_circuit_stays_open_for_provider_retry_hint(make_proxy, upstream, clock, scripted):
    gateway, served_endpoints = make_proxy(route=["paid", "app"]), []
    upstream.enqueue_responses(scripted)
    for seconds in (0, 18, 3):
        clock.advance(seconds)
        served_endpoints.append((await gateway.chat()).endpoint)
    assert (served_endpoints, upstream.request_count) == (["app", "app", "paid"], 2)


@pytest.mark.parametrize(
    "scripted",
    [
        make_error_response(429, make_openai_limit_headers(tokens=(900, "6s"))),
        make_error_response(429, make_openai_limit_headers(tokens=(0, "soon"))),
        with_content_length(
            make_json_response({"error": {"message": 'Bad input: {"retry_after": 60}'}}, 429)
        ),
        with_content_length(ScriptedResponse([b"corrupt"], 429, {"content-encoding": "gzip"})),
    ],
    ids=["quota remaining", "invalid reset", "hint in echoed input", "corrupt gzip"],
)
async def test_429_without_valid_retry_hint_gets_no_retry_after(make_proxy, upstream, scripted):
    upstream.enqueue_responses(scripted)
    response = await make_proxy().chat()
    assert (response.status, response.headers.get("retry-after"), response.body) == (429, None, scripted.body)


@pytest.fixture
def set_environment(monkeypatch, no_proxy):
    """A function that sets environment variables. All proxy and CA variables start unset."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    # Resolve every hostname to 127.0.0.1, so that a test reaches only its own servers.
    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *args, **kwargs: getaddrinfo("127.0.0.1", *args, **kwargs)
    )
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.fixture
async def tls_upstream(serve, tmp_path):
    """A `MockModel` served over TLS. Its certificate is issued by the CA in `tls_upstream.ca_file`."""
    ca, tls_upstream = trustme.CA(), MockModel(make_completion())
    tls_upstream.ca_file = tmp_path / "authorities" / "ca.pem"
    tls_upstream.ca_file.parent.mkdir()
    ca.cert_pem.write_to_path(tls_upstream.ca_file)
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls_upstream.url = (await serve(tls_upstream, ssl_certfile=tmp_path / "server.pem")).replace(
        "http", "https"
    )
    return tls_upstream


@pytest.fixture
def proxy(tmp_path):
    """Tinyproxy on loopback, with basic authentication. `proxy.get_request_lines()` reads its log."""
    port, config_file, log_file = find_free_port(), tmp_path / "tinyproxy.conf", tmp_path / "tinyproxy.log"
    config_file.write_text(f"Port {port}\nListen 127.0.0.1\nBasicAuth ann pass.word\nLogLevel Connect\n")
    with log_file.open("w") as output:
        process = subprocess.Popen(
            [require_program("tinyproxy"), "-d", "-c", config_file], stdout=output, stderr=output
        )
    try:
        poll_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        process.address = f"127.0.0.1:{port}"
        process.url = f"http://ann:pass%2Eword@{process.address}"
        process.get_request_lines = lambda: [
            line.rpartition("): ")[2] for line in log_file.read_text().splitlines() if "Request (" in line
        ]
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    "variable", ["SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
)
async def test_ca_from_environment_variable_is_trusted(make_proxy, tls_upstream, set_environment, variable):
    if variable == "SSL_CERT_DIR":
        subprocess.run([require_program("openssl"), "rehash", tls_upstream.ca_file.parent], check=True)
    set_environment(
        **{variable: tls_upstream.ca_file.parent if variable == "SSL_CERT_DIR" else tls_upstream.ca_file}
    )
    assert (await make_proxy(url=tls_upstream.url).chat()).status == 200


@pytest.mark.parametrize("mismatch", ["ca", "hostname"])
async def test_invalid_certificate_returns_502_without_sending_request(
    make_proxy, tls_upstream, set_environment, caplog, mismatch
):
    if mismatch == "hostname":
        set_environment(SSL_CERT_FILE=tls_upstream.ca_file)
    response = await make_proxy(
        url=tls_upstream.url.replace("127.0.0.1", "localhost") if mismatch == "hostname" else tls_upstream.url
    ).chat()
    assert (response.status, response.error["code"], tls_upstream.request_count) == (
        502,
        "upstream_unreachable",
        0,
    )
    assert "SSL_CERT_FILE" in caplog.text


async def test_unreadable_ca_bundle_is_config_error(make_proxy, tls_upstream, set_environment, tmp_path):
    set_environment(REQUESTS_CA_BUNDLE=tmp_path / "missing.pem")
    with pytest.raises(ConfigError, match=r"REQUESTS_CA_BUNDLE: .*missing\.pem"):
        await make_proxy(url=tls_upstream.url).chat()


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_requests_use_http_proxy_with_credentials(
    make_proxy, upstream, set_environment, proxy, variable
):
    set_environment(**{variable: proxy.url.removeprefix("http://")}, NO_PROXY="<-loopback>")
    gateway = make_proxy()
    assert [(await gateway.chat()).status for _ in range(2)] == [200, 200]
    assert proxy.get_request_lines() == [f"POST {upstream.url}{CHAT_PATH} HTTP/1.1"] * 2
    assert upstream.last_request.headers["authorization"] == f"Bearer {API_KEY}"


async def test_tls_is_tunnelled_without_forwarding_proxy_credentials(
    make_proxy, tls_upstream, set_environment, proxy
):
    set_environment(HTTPS_PROXY=proxy.url, NO_PROXY="<-loopback>", SSL_CERT_FILE=tls_upstream.ca_file)
    assert (await make_proxy(url=tls_upstream.url).chat()).status == 200
    assert proxy.get_request_lines() == [f"CONNECT {tls_upstream.url.removeprefix('https://')} HTTP/1.1"]
    assert "proxy-authorization" not in tls_upstream.last_request.headers


@pytest.mark.parametrize("tls", [False, True])
async def test_proxy_auth_failure_returns_502_without_leaking_password(
    make_proxy, upstream, tls_upstream, set_environment, proxy, caplog, tls
):
    set_environment(ALL_PROXY=f"http://ann:mistyped@{proxy.address}", NO_PROXY="<-loopback>")
    response = await make_proxy(url=(tls_upstream if tls else upstream).url).chat()
    assert (response.status, upstream.request_count + tls_upstream.request_count) == (502, 0)
    assert "proxy" in caplog.text
    assert "mistyped" not in caplog.text + response.body.decode()


@pytest.mark.parametrize(
    ("host", "no_proxy_value"),
    [
        ("127.0.0.1", ""),
        ("localhost", "example.com"),
        ("127.0.0.1", "<-loopback>, *"),
        ("127.0.0.1", "<-loopback>, 127.0.0.0/24"),
        ("localhost", "<-loopback>,.localhost"),
        ("localhost", "<-loopback>,localhost:{port}"),
    ],
)
async def test_loopback_and_no_proxy_hosts_bypass_proxy(
    make_proxy, upstream, set_environment, proxy, host, no_proxy_value
):
    set_environment(
        HTTP_PROXY=proxy.url, NO_PROXY=no_proxy_value.format(port=upstream.url.rpartition(":")[2])
    )
    assert (await make_proxy(url=upstream.url.replace("127.0.0.1", host)).chat()).status == 200
    assert proxy.get_request_lines() == []


async def test_socks_proxy_is_config_error(make_proxy, set_environment, unreachable_url):
    set_environment(
        ALL_PROXY=unreachable_url.replace("http://", "socks5://ann:hidden@"), NO_PROXY="<-loopback>"
    )
    with pytest.raises(ConfigError, match="ALL_PROXY: is not the URL of an HTTP proxy") as exc_info:
        await make_proxy().chat()
    assert "hidden" not in str(exc_info.value)
