"""The connection options of the commands that use the management API."""

import functools
from collections.abc import Callable
from typing import Any

import click
import httpx

from gateway_client import GatewayClient, RetryPolicy
from gateway_middleware.cli.errors import escape_control_characters
from gateway_middleware.cli.output import json_option

# The command is interactive, so an unavailable gateway is reported within seconds.
_RETRY_POLICY = RetryPolicy(max_attempts=3, deadline=30)
_TIMEOUT = httpx.Timeout(30, connect=5)


def pass_client(callback: Callable[..., None]) -> Callable[..., None]:
    """Add the connection options and `--json`, and pass a `GatewayClient` as `callback`'s first argument."""

    @click.option("--url", envvar="GATEWAY_URL", help="The gateway's base URL. Default: GATEWAY_URL.")
    @click.option("--api-key", help="Default: GATEWAY_API_KEY, which other users of a machine cannot see.")
    @click.option("--mount", envvar="GATEWAY_MOUNT", default="/gateway", help="The config's mount, if set.")
    @json_option
    @functools.wraps(callback)
    def invoke_with_client(url: str | None, api_key: str | None, mount: str, **arguments: Any) -> None:
        if not url:
            raise click.UsageError("No gateway URL: pass --url or set GATEWAY_URL.")
        try:
            with GatewayClient(url, api_key, retry=_RETRY_POLICY, timeout=_TIMEOUT, mount=mount) as client:
                callback(client, **arguments)
        except ValueError as error:  # the client rejected an argument before sending a request
            raise click.UsageError(escape_control_characters(str(error))) from error

    return invoke_with_client
