"""Authentication for an MCP server that uses the mcp package's auth middleware.

That middleware runs in the wrapped app, after the gateway needs the principal. Running its two stages here
too keeps token validation and the `WWW-Authenticate` challenge identical to the server's.
"""

from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, empty_receive
from starlette.types import Message, Receive, Scope, Send

from gateway_middleware.auth.authenticators import Identify
from gateway_middleware.auth.credentials import infer_principal_kind, parse_groups
from gateway_middleware.auth.principal import Principal

if TYPE_CHECKING:
    from mcp.server.auth.provider import AccessToken, TokenVerifier
    from mcp.server.auth.settings import AuthSettings

_ERROR_MESSAGES = {
    401: "The request has no valid access token.",
    403: "The access token lacks a required scope.",
}


def mcp_identity(
    token_verifier: TokenVerifier, auth: AuthSettings | None = None, *, groups_claim: str | None = None
) -> Identify:
    """Return an `identify` function that authenticates requests with an MCP server's `token_verifier`.

    The principal is the token's `subject`, or else its `client_id` as a service principal. Its groups are
    the token's scopes, or the claim that `groups_claim` names. Given the server's `auth` settings, their
    scopes and resource are checked too, and the challenge names their URL rather than the request's.
    """
    from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend, RequireAuthMiddleware
    from mcp.server.auth.routes import build_resource_metadata_url
    from pydantic import AnyHttpUrl

    if not callable(getattr(token_verifier, "verify_token", None)):
        raise TypeError("mcp_identity takes the server's token verifier: an object with verify_token().")
    resource = auth.resource_server_url if auth else None
    backend = BearerAuthBackend(
        token_verifier, resource_server_url=resource if auth and auth.validate_token_resource else None
    )

    def get_metadata_url(connection: HTTPConnection) -> AnyHttpUrl | None:
        if auth:
            return resource and build_resource_metadata_url(resource)
        url = connection.url
        try:
            request_url = AnyHttpUrl(f"{url.scheme}://{quote(url.netloc, ':[]')}{quote(url.path)}")
            return build_resource_metadata_url(request_url)
        except ValueError:
            return None

    async def identify(connection: HTTPConnection) -> Principal:
        auth_credentials, user = await backend.authenticate(connection) or (None, None)
        require_auth = RequireAuthMiddleware(
            _accept_request,
            (auth and auth.required_scopes) or [],
            get_metadata_url(connection) if auth or not user else None,
            scopes_supported=auth.scopes_supported if auth else None,
        )
        scope = {**connection.scope, "auth": auth_credentials, "user": user}
        await require_auth(scope, empty_receive, _raise_challenge)
        assert user is not None
        return _build_principal(user.access_token, groups_claim)

    return identify


async def _accept_request(scope: Scope, receive: Receive, send: Send) -> None:
    pass


async def _raise_challenge(response_start: Message) -> None:
    status, challenge = response_start["status"], Headers(raw=response_start["headers"])["www-authenticate"]
    raise HTTPException(status, _ERROR_MESSAGES.get(status), {"www-authenticate": challenge})


def _build_principal(token: AccessToken, groups_claim: str | None) -> Principal:
    claims, name = token.claims or {}, token.subject or token.client_id
    groups = parse_groups(claims, groups_claim) if groups_claim else token.scopes
    kind = infer_principal_kind({**claims, "sub": name, "client_id": token.client_id})
    return Principal(name, groups, kind)
