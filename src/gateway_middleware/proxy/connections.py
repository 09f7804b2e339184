"""Connections to HTTP upstreams: proxies, trusted certificate authorities, and the connection pool."""

import asyncio
import os
import ssl
from contextlib import suppress
from functools import cache
from ipaddress import ip_address, ip_network
from typing import TYPE_CHECKING

from yarl import URL

from gateway_middleware.errors import ConfigError

if TYPE_CHECKING:
    from aiohttp import ClientSession

_SessionKey = tuple[asyncio.AbstractEventLoop, bool]
_CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PROXY_LOOPBACK_RULE = "<-loopback>"
"""Chromium's `NO_PROXY` entry for sending even loopback traffic through the proxy."""


def find_proxy(url: URL) -> URL | None:
    """Return the proxy that the environment sets for `url`. Raise `ConfigError` if it is invalid."""
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies:
        return None
    host, bypass_rules = url.host or "", [rule.strip() for rule in proxies.get("no", "").split(",")]
    if _PROXY_LOOPBACK_RULE not in bypass_rules:
        # To a proxy, loopback is its own machine, where it would deliver the operator's API key.
        bypass_rules += ["127.0.0.0/8", "::1"]
        if f".{host}".endswith(".localhost"):
            return None
    is_bypassed = any(rule == "*" or _is_in_network(host, rule) for rule in bypass_rules)
    if is_bypassed or proxy_bypass(f"{host}:{url.port}"):
        return None
    with suppress(ValueError):
        proxy = URL(proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    # The value is not shown, because it may contain a password.
    raise ConfigError(
        f"{scheme.upper()}_PROXY: is not the URL of an HTTP proxy. "
        f"Write it as http://user:password@host:3128, or add {host} to NO_PROXY."
    )


def get_tls_context() -> ssl.SSLContext:
    """Return a context that trusts the system's CAs and the environment's, or raise `ConfigError`."""
    return _build_tls_context(tuple((name, path) for name in _CA_VARIABLES if (path := os.environ.get(name))))


@cache
def _build_tls_context(variables: tuple[tuple[str, str], ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    # OpenSSL reads SSL_CERT_FILE by itself, and reports nothing when it cannot.
    for path, name in {path: name for name, path in variables if name != "SSL_CERT_DIR"}.items():
        try:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        except OSError:
            message = f"{name}: no certificates can be read from {path}. Name a PEM file, or unset it."
            raise ConfigError(message) from None
    return context


def _is_in_network(host: str, network: str) -> bool:
    try:
        return ip_address(host) in ip_network(network, strict=False)
    except ValueError:
        return False


class ConnectionPool:
    """The aiohttp sessions of each event loop. They close with their loop, so they need no lifespan."""

    def __init__(self) -> None:
        self._sessions: dict[_SessionKey, tuple[ClientSession, asyncio.Task[None]]] = {}

    def get_session(self, *, keep_alive: bool) -> ClientSession:
        """Return a session of the running loop. Without `keep_alive`, each request has its own connection."""
        loop = asyncio.get_running_loop()
        key = loop, keep_alive
        if key not in self._sessions:
            import aiohttp

            # uvicorn closes an idle connection after five seconds, and a request must not race with that.
            idle_timeout = 4 if keep_alive else None
            connector = aiohttp.TCPConnector(
                limit=0, force_close=not keep_alive, keepalive_timeout=idle_timeout
            )
            session = aiohttp.ClientSession(
                connector=connector, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
            )
            self._sessions[key] = session, loop.create_task(self._close_on_cancel(key, session))
        return self._sessions[key][0]

    async def close(self) -> None:
        """Close the running loop's sessions."""
        for keep_alive in (True, False):
            if entry := self._sessions.get((asyncio.get_running_loop(), keep_alive)):
                entry[1].cancel()
                await asyncio.wait([entry[1]])

    async def _close_on_cancel(self, key: _SessionKey, session: ClientSession) -> None:
        try:
            await key[0].create_future()  # a loop that shuts down cancels its tasks
        finally:
            del self._sessions[key]
            await session.close()
