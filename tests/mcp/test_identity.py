"""`mcp_identity`, in front of a server that uses the `mcp` package's authentication."""

import httpx
import pytest
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings

from gateway_middleware import GatewayMiddleware, mcp_identity
from tests.support.asgi_client import AsgiRequest
from tests.support.gateway import make_auth_headers

RESOURCE_URL = "https://tools.example.com/mcp"
TOKENS = {
    "alice": {"subject": "alice"},
    "bob": {"subject": "bob"},
    "carol": {"subject": "carol", "scopes": ["read", "pro"]},
    "dave": {"subject": "dave", "claims": {"teams": ["pro"]}},
    "etl": {"client_id": "etl"},
    "expired": {"subject": "alice", "expires_at": 1},
    "unscoped": {"subject": "alice", "scopes": []},
    "other-resource": {"subject": "alice", "resource": "https://other.example.com/mcp"},
}
LIMITS = {
    "default_user": {"qpm": 1},
    "users": {"alice": {"qpm": 2}},
    "per_member": {"pro": {"qpm": 3}},
    "service_principals": {"etl": {"qpm": 4}},
}
AUTH_SETTINGS = AuthSettings(
    issuer_url="https://login.example.com",
    resource_server_url=RESOURCE_URL,
    required_scopes=["read"],
    validate_token_resource=True,
)


class MockTokenVerifier:
    async def verify_token(self, token):
        fields = TOKENS.get(token.removesuffix("-key"))
        defaults = {"client_id": "desktop-app", "scopes": ["read"], "resource": RESOURCE_URL}
        return fields and AccessToken(token=token, **{**defaults, **fields})


@pytest.fixture
def start_authenticated_harness(make_harness, serve, clock):
    async def start(identify, limits=LIMITS):
        harness = make_harness(token_verifier=MockTokenVerifier(), auth=AUTH_SETTINGS)
        harness.app = harness.server.streamable_http_app()
        config = {"services": {"tools": {"kind": "mcp", "limits": limits}}}
        harness.app.add_middleware(GatewayMiddleware, config=config, identify=identify, clock=clock)
        harness.url = f"{await serve(harness.app)}/mcp"
        return harness

    return start


async def test_users_of_same_oauth_client_have_separate_limits(start_authenticated_harness):
    harness = await start_authenticated_harness(mcp_identity(MockTokenVerifier()))
    principals = ("bob", "alice", "carol", "etl")
    assert [await harness.count_admitted(5, principal) for principal in principals] == [1, 2, 3, 4]


async def test_groups_claim_replaces_scopes_as_source_of_groups(start_authenticated_harness):
    harness = await start_authenticated_harness(mcp_identity(MockTokenVerifier(), groups_claim="teams"))
    assert [await harness.count_admitted(5, principal) for principal in ("carol", "dave")] == [1, 3]


@pytest.mark.parametrize("principal", [None, "mallory", "expired", "unscoped", "other-resource"])
async def test_invalid_token_gets_same_challenge_as_from_server(
    start_authenticated_harness, make_harness, principal
):
    harness = await start_authenticated_harness(mcp_identity(MockTokenVerifier(), AUTH_SETTINGS))
    unwrapped_app = make_harness(
        token_verifier=MockTokenVerifier(), auth=AUTH_SETTINGS
    ).server.streamable_http_app()
    gateway_response, server_response = [
        await AsgiRequest(app, "/mcp", {}, headers=make_auth_headers(principal))
        for app in (harness.app, unwrapped_app)
    ]
    assert (gateway_response.status, gateway_response.headers["www-authenticate"]) == (
        server_response.status,
        server_response.headers["www-authenticate"],
    )
    assert (gateway_response.json["error"]["code"], gateway_response.read_chunk_count) == (
        403 if principal == "unscoped" else 401,
        0,
    )


async def test_challenge_without_auth_settings_points_to_server_metadata(start_authenticated_harness):
    harness = await start_authenticated_harness(mcp_identity(MockTokenVerifier()))
    async with httpx.AsyncClient() as http_client:
        challenge = (await http_client.post(harness.url, json={})).headers["www-authenticate"]
        url = harness.url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
        assert challenge == f'Bearer resource_metadata="{url}"'
        assert (await http_client.get(url)).json()["authorization_servers"] == ["https://login.example.com"]


@pytest.mark.parametrize("host", ['x", scope="admin', "", "[", "é"])
async def test_host_header_cannot_inject_challenge_parameters(start_authenticated_harness, host):
    response = await AsgiRequest(
        (await start_authenticated_harness(mcp_identity(MockTokenVerifier()))).app,
        "/mcp",
        {},
        headers={"host": host},
    )
    assert (response.status, response.headers["www-authenticate"].count('"')) == (401, 2)


async def test_token_rejected_only_by_server_consumes_no_limit(start_authenticated_harness):
    harness = await start_authenticated_harness(mcp_identity(MockTokenVerifier()))
    tool_call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search"}}
    for principal, status in (("unscoped", 403), ("other-resource", 401)):
        assert (
            await AsgiRequest(harness.app, "/mcp", tool_call, headers=make_auth_headers(principal))
        ).status == status
    assert await harness.count_admitted(3) == 2


def test_non_verifier_argument_raises_type_error():
    with pytest.raises(TypeError, match="verify_token"):
        mcp_identity(AUTH_SETTINGS)
