"""Quotas and reserved capacity in front of a model API, as ASGI middleware."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway_middleware.asgi.middleware import GatewayMiddleware as GatewayMiddleware
    from gateway_middleware.asgi.usage_report import report_usage as report_usage
    from gateway_middleware.auth.mcp import mcp_identity as mcp_identity
    from gateway_middleware.auth.principal import Principal as Principal
    from gateway_middleware.config import Config as Config
    from gateway_middleware.config import load_config as load_config
    from gateway_middleware.errors import ConfigError as ConfigError
    from gateway_middleware.server.app import create_app as create_app

# The `gateway` command lives in this package, and most of what it does needs none of the server.
_MODULES = {
    "Config": "config",
    "ConfigError": "errors",
    "GatewayMiddleware": "asgi.middleware",
    "Principal": "auth.principal",
    "create_app": "server.app",
    "load_config": "config",
    "mcp_identity": "auth.mcp",
    "report_usage": "asgi.usage_report",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
