"""Command errors: one line on stderr, and an exit code for scripts. Click exits with 2 on a usage error."""

from collections.abc import Iterator
from contextlib import contextmanager

import click


class CommandError(click.ClickException):
    """The gateway, the config or the user rejected the command, and nothing changed."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(" ".join(message.splitlines())))


class UnavailableError(CommandError):
    """The gateway was unreachable or failed to respond. A retry may succeed."""

    exit_code = 3


def escape_control_characters(text: str) -> str:
    """Return `text` with its unprintable characters escaped, so that it cannot control a terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert client, config and file system errors to `CommandError`, which prints no traceback."""
    try:
        yield
    except click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError:
        raise
    except Exception as error:
        # Imported lazily, since `gateway --help` needs neither.
        import gateway_client as client
        from gateway_middleware.errors import ConfigError

        match error:
            case client.AuthenticationError():
                raise CommandError(f"{error} Set GATEWAY_API_KEY to a valid API key.") from error
            case client.TransportError() | client.ServerError() | client.InvalidReplyError():
                raise UnavailableError(str(error)) from error
            case client.StatusError(code=None, status_code=404 | 405):
                message = "No management API at that URL. Check --url, --mount and the config's `admins`."
                raise CommandError(message) from error
            case client.GatewayError() | ConfigError():
                raise CommandError(str(error)) from error
            case OSError(filename=str(path)):
                raise CommandError(f"{path}: {error.strerror}.") from error
        raise
