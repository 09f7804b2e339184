"""A client for the gateway that retries rate-limited requests, so that applications need not handle 429s."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway_client._exports import *  # noqa: F403
else:
    # The exports are lazy, so that the server can import `gateway_client.wire` without loading httpx.
    def __getattr__(name):
        if name == "__all__" or name[:1].isupper():
            exports = {
                key: value
                for key, value in vars(import_module("gateway_client._exports")).items()
                if isinstance(value, type) and value.__module__.startswith(__name__)
            }
            globals().update(exports, __all__=sorted(exports))
            if name in globals():
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})
