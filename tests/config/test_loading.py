"""Config sources, and the error messages for invalid configs."""

import pytest

from gateway_middleware import Config, ConfigError, GatewayMiddleware, load_config
from tests.support.gateway import GatewayHarness, make_chat_config

TOML = """
[keys.alice]
key = "${ALICE_KEY}"

[services.chat.limits]
default_user = { qpm = 2 }
"""
URL = "https://api.example.com/v1"


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    monkeypatch.setenv("ALICE_KEY", "alice-key\n")
    path = tmp_path / "gateway.toml"
    path.write_text(TOML)
    return path


@pytest.mark.parametrize("source", ["str", "path", "mapping", "Config", "environment"])
async def test_all_config_sources_are_equivalent(config_path, monkeypatch, source):
    mapping = {
        "keys": {"alice": {"key": "${ALICE_KEY}"}},
        "services": {"chat": {"limits": {"default_user": {"qpm": 2}}}},
    }
    assert isinstance(load_config(config_path), Config)
    assert load_config(config_path) == load_config(mapping)
    monkeypatch.setenv("GATEWAY_CONFIG", str(config_path) if source == "environment" else "not-this.toml")
    sources = {
        "str": str(config_path),
        "path": config_path,
        "mapping": mapping,
        "Config": load_config(config_path),
    }
    assert await GatewayHarness(sources.get(source)).count_admitted(5) == 2


async def test_variable_expands_as_number_or_substring(make_gateway, monkeypatch):
    monkeypatch.setenv("RATE", "3")
    for limit in ({"qpm": "${RATE}"}, {"requests": "${RATE}/minute"}):
        assert await make_gateway({"service": limit}).count_admitted(5) == 3


async def test_api_key_file_is_relative_to_config_file(config_path, upstream):
    config_path.with_name("provider.key").write_text("sk-1\n")
    endpoint = f'[endpoints.paid]\nurl = "{upstream.url}"\napi_key_file = "provider.key"\n'
    config_path.write_text(f'{TOML}[services.chat]\nroute = ["paid"]\n{endpoint}')
    await GatewayHarness(config_path).chat()
    assert upstream.last_request.headers["authorization"] == "Bearer sk-1"


def make_keyless_config(limits=None, identity=None, **service):
    top_level = {"keys": {}} | ({"identity": identity} if identity else {})
    return make_chat_config(limits, endpoints={"paid": {"url": URL}}, top_level=top_level, **service)


def make_endpoint_config(**endpoint):
    return make_chat_config(endpoints={"paid": endpoint})


def make_named_limits(count):
    return {f"name{index}": {"qpm": 1} for index in range(count)}


LIMITS_PATH = "services.chat.limits"
INVALID_CONFIGS = [
    (make_chat_config({"service": {"rpm": 1}}), f"{LIMITS_PATH}.service.rpm", "'qpm'"),
    (make_chat_config({"qpm": 1}), f"{LIMITS_PATH}.qpm", "service = { qpm"),
    (
        make_chat_config({"users": {"john": {"doe": {"qpm": 1}}}}),
        f"{LIMITS_PATH}.users.john.doe",
        '"john.doe"',
    ),
    (
        make_chat_config({"default_user": {"requests": 60}}),
        f"{LIMITS_PATH}.default_user.requests",
        "60/minute",
    ),
    (make_chat_config(admins=["alice"]), "services.chat.admins", "top of the file"),
    ({"keys": {"alice": {"key": "$ALICE_KEY"}}}, "keys.alice.key", "${ALICE_KEY}"),
    ({"servces": {}}, "servces", "'services'"),
    (make_chat_config({"service": {"qmp": 1}}), f"{LIMITS_PATH}.service.qmp", "'qpm'"),
    (make_chat_config({"user": {}}), f"{LIMITS_PATH}.user", "'users'"),
    (make_chat_config({"users": {"bob": {"tpm": "many"}}}), f"{LIMITS_PATH}.users.bob.tpm", "an integer"),
    (make_chat_config({"service": {"tpm": "20,000"}}), f"{LIMITS_PATH}.service.tpm", "20_000"),
    (make_chat_config({"service": {"qpm": -1}}), f"{LIMITS_PATH}.service.qpm", "0"),
    (make_chat_config({"service": {"qpm": 1.5}}), f"{LIMITS_PATH}.service.qpm", "an integer"),
    (make_chat_config({"service": {"qpm": True}}), f"{LIMITS_PATH}.service.qpm", "an integer"),
    (make_chat_config({"service": 60}), f"{LIMITS_PATH}.service", "table"),
    (make_chat_config({"service": {"requests": "lots"}}), f"{LIMITS_PATH}.service.requests", "/hour"),
    (make_chat_config({"service": {"qpm": 1, "requests": "1/second"}}), f"{LIMITS_PATH}.service", "Keep one"),
    (make_chat_config({"service": {"tokens": "9/hour"}}), f"{LIMITS_PATH}.service.tokens", "[storage] dir"),
    (make_chat_config({"service": {"tpm": 1}}, kind="mcp"), f"{LIMITS_PATH}.service.tpm", "qpm"),
    (make_chat_config({"users": make_named_limits(21)}), LIMITS_PATH, "max_limits"),
    (make_chat_config({"groups": make_named_limits(6)}), LIMITS_PATH, "max_group_limits"),
    (make_chat_config(hold="max_token"), "services.chat.hold", "'max_tokens'"),
    (make_chat_config(paths="/ask"), "services.chat.paths", "list"),
    (make_chat_config(paths=["ask"]), "services.chat.paths", "/ask"),
    (make_chat_config(paths=["/a/*/b"]), "services.chat.paths", "end it in '*'"),
    (make_chat_config(paths=["/items/{id}"]), "services.chat.paths", "end it in '*'"),
    (make_chat_config(route=["shard"], endpoints={"shared": {}}), "services.chat.route", "'shared'"),
    (make_chat_config(route=[]), "services.chat.route", "Name an endpoint"),
    (
        make_chat_config(kind="mcp", route=["app", "b"], endpoints={"b": {}}),
        "services.chat.route",
        "one endpoint",
    ),
    (make_chat_config(fallback_on=[200]), "services.chat.fallback_on", "5xx"),
    (make_chat_config(top_level={"services": {"a": {}, "b": {}}}), "services.b", "paths or models"),
    (make_chat_config(top_level={"identity": "starlete"}), "identity", "'starlette'"),
    (
        make_chat_config(top_level={"identity": "no_such_package:caller"}),
        "identity",
        "package.module:function",
    ),
    (make_chat_config(top_level={"max_body_bytes": 0}), "max_body_bytes", "above 0"),
    ({"keys": {"bob": {"key": "${NO_SUCH_VARIABLE}"}}}, "keys.bob.key", "NO_SUCH_VARIABLE"),
    ({"keys": {"bob": {"key": ""}}}, "keys.bob.key", "Set a value"),
    ({"keys": {"bob": {}}}, "keys.bob", "key_sha256"),
    ({"keys": {"bob": {"key_sha256": "abc"}}}, "keys.bob.key_sha256", "64"),
    ({"keys": {"a": {"key": "same"}, "b": {"key": "same"}}}, "keys.b", "unique key"),
    ({"identity": "keys"}, "identity", "[keys."),
    (make_keyless_config({"default_user": {"qpm": 1}}), f"{LIMITS_PATH}.default_user", "[keys]"),
    (make_keyless_config({"groups": make_named_limits(1)}), f"{LIMITS_PATH}.groups.name0", "[keys]"),
    (make_keyless_config(query=["alice"]), "services.chat.query", "[keys]"),
    (make_keyless_config(route=["app", "paid"]), "services.chat.route", "public = true"),
    (make_keyless_config(identity="address", route=["paid"]), "services.chat.route", "public = true"),
    (make_keyless_config(identity="credential", route=["paid"]), "services.chat.route", "public = true"),
    (make_endpoint_config(url="api.example.com"), "endpoints.paid.url", "https://"),
    (make_endpoint_config(url=f"{URL}/chat/completions"), "endpoints.paid.url", "base URL"),
    (make_endpoint_config(url=URL, provider="opnai"), "endpoints.paid.provider", "'openai'"),
    (
        make_endpoint_config(url=URL, api_key_file="no-such-file"),
        "endpoints.paid.api_key_file",
        "Check the path",
    ),
    (make_endpoint_config(capacity="reserve"), "endpoints.paid.capacity", "'reserved'"),
    (make_endpoint_config(expires_at="2027-06-30T00:00:00"), "endpoints.paid.expires_at", "Z"),
    (make_endpoint_config(output_weight=float("nan")), "endpoints.paid.output_weight", "number"),
    (make_endpoint_config(price={"input": -1}), "endpoints.paid.price.input", "0 or more"),
]


@pytest.mark.parametrize(
    ("config", "key", "fix"), INVALID_CONFIGS, ids=[key for _, key, _ in INVALID_CONFIGS]
)
def test_config_error_names_key_and_fix(model, config, key, fix):
    with pytest.raises(ConfigError) as raised:
        GatewayMiddleware(model, config)
    key_path, _, message = str(raised.value).partition(": ")
    assert key_path == key
    assert fix in message


@pytest.mark.parametrize(
    "config",
    [
        make_chat_config({"users": make_named_limits(15), "groups": make_named_limits(5)}),
        make_chat_config({"users": make_named_limits(21)}, max_limits=21),
        make_chat_config({"groups": make_named_limits(6)}, max_group_limits=6),
        make_keyless_config({"service": {"qpm": 1}}),
        make_keyless_config(route=["app", "paid"], public=True),
        make_keyless_config(identity="starlette", route=["app", "paid"]),
    ],
)
def test_config_with_suggested_fix_loads(config):
    assert list(load_config(config).services) == ["chat"]


@pytest.mark.parametrize(
    ("content", "fix"), [(None, "Check the path"), (b"[services\n", "line 1"), (b"\xff\xfe", "UTF-8")]
)
def test_unreadable_file_error_names_path(tmp_path, content, fix):
    path = tmp_path / "gateway.toml"
    if content:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=rf"gateway\.toml: .*{fix}"):
        load_config(path)


def test_missing_config_error_names_environment_variable(model, monkeypatch):
    monkeypatch.delenv("GATEWAY_CONFIG", raising=False)
    with pytest.raises(ConfigError, match="GATEWAY_CONFIG"):
        GatewayMiddleware(model)


@pytest.mark.parametrize(
    "config",
    [
        make_endpoint_config(url=URL, api_key="hunter2\nmore"),
        make_endpoint_config(url=URL, api_key=["hunter2"]),
        make_endpoint_config(url=URL, apikey="hunter2"),
        make_endpoint_config(url="https://me:hunter2@api.example.com"),
        {"keys": {"bob": "hunter2"}},
        {"keys": {"bob": {"key_sha256": "hunter2"}}},
    ],
)
def test_config_error_omits_secrets(config):
    with pytest.raises(ConfigError) as raised:
        load_config(config)
    assert "hunter2" not in str(raised.value)


def test_config_repr_masks_secrets():
    config_repr = repr(load_config(make_endpoint_config(url=f"{URL}?token=hunter2", api_key="hunter2")))
    assert "hunter2" not in config_repr
    assert "alice-key" not in config_repr
