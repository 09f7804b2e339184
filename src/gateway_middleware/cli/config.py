"""`gateway init`, `check` and `import`: create and validate a config."""

import shlex
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO

import click
import tomlkit
from jinja2 import Template

from gateway_middleware.cli.errors import CommandError
from gateway_middleware.cli.keys import generate_key_table
from gateway_middleware.cli.output import json_option, print_json, print_line, print_table
from gateway_middleware.config import Service, load_config
from gateway_middleware.config.databricks import INVALID_NAME_CHARACTERS, ImportedService, parse_rate_limits
from gateway_middleware.config.warnings import collect_config_warnings
from gateway_middleware.errors import ConfigError
from gateway_middleware.formatting import pluralize
from gateway_middleware.server.validation import validate_serve_config

_MAX_IMPORT_BYTES = 2**22
_LEDGER_NOTE = (
    "The ledger was not checked. A gateway still rejects a file that removes reserved capacity, "
    "or conflicts with a service or limit that was set through the API."
)
_IDENTITY_TOML = """\
# Databricks authenticated each request. Here your app's AuthenticationMiddleware does, unless you
# change this to "keys" or "jwt". Principal and group names must match those below.
identity = "starlette"
"""
_STORAGE_TOML = """\
[storage]  # an hourly limit must survive a restart
dir = ".gateway"
"""


@click.command()
@click.argument("path", type=click.Path(path_type=Path), default="gateway.toml")
@click.option("--admin", default="admin", show_default=True, help="The name of the first admin.")
@click.option("--url", metavar="MODEL_URL", help="A model server's base URL, for `gateway serve`.")
@json_option
def init_command(path: Path, admin: str, url: str | None, as_json: bool) -> None:
    """Write a commented config to PATH (gateway.toml), and print a first admin API key once."""
    key, key_table = generate_key_table(admin, ["admins"])
    if url is not None:
        _validate_url(url)
    source = files(__package__).joinpath("starter.toml.jinja").read_text(encoding="utf-8")
    template = Template(source, trim_blocks=True, keep_trailing_newline=True)
    text = template.render(url=url and tomlkit.string(url).as_string()) + key_table
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise CommandError(f"{path} exists already, and is unchanged. Pass another PATH.") from None
    if as_json:
        print_json({"config": str(path), "principal": admin, "key": key})
        return
    if url:
        print_line(f"Wrote {path}. Run it:", stderr=True)
        print_line(f"    gateway serve {shlex.quote(str(path))}", stderr=True)
    else:
        print_line(f"Wrote {path}. Add it to your app:", stderr=True)
        print_line(f"    app.add_middleware(GatewayMiddleware, config={str(path)!r})", stderr=True)
        print_line("With no app, delete it and run `gateway init --url MODEL_URL`.", stderr=True)
    print_line(f"The key of {admin} is not stored, so copy it now into GATEWAY_API_KEY:", stderr=True)
    print_line(key)


def _validate_url(url: str) -> None:
    if not url.isprintable():
        raise CommandError("--url: has invisible or control characters. Remove them.")
    try:
        load_config({"endpoints": {"shared": {"url": url}}})
    except ConfigError as error:
        raise CommandError(str(error).replace("endpoints.shared.url", "--url")) from None


@click.command()
@click.argument("path", type=click.Path(path_type=Path), envvar="GATEWAY_CONFIG", default="gateway.toml")
@click.option("--identify", is_flag=True, help="The app passes identify= to the middleware.")
@click.option("--standalone", is_flag=True, help="The config is for `gateway serve`, which has no app.")
@json_option
def check_command(path: Path, identify: bool, standalone: bool, as_json: bool) -> None:
    """Validate the config at PATH (GATEWAY_CONFIG, else gateway.toml). It opens no database or connection."""
    config = load_config(path, has_identify=identify)
    needs_app = False
    try:
        validate_serve_config(config)
    except ConfigError:
        if standalone:
            raise
        needs_app = True
    services = []
    for name, service in config.services.items():
        limits = len(list(service.limits.iter_limits()))
        services.append({"service": name, "kind": service.kind, "route": service.endpoints, "limits": limits})
    for warning in collect_config_warnings(config):
        click.echo(f"Warning: {warning}", err=True)
    if not as_json:
        keys, models = pluralize(len(config.keys), "key"), pluralize(len(config.models), "model")
        print_line(f"{path} is valid. It has {keys} and sells {models}.")
        if needs_app:
            print_line("It needs an app to wrap. For `gateway serve`, run `gateway check --standalone`.")
    if config.storage.ledger_url:
        print_line(_LEDGER_NOTE, stderr=as_json)
    if as_json:
        print_json({"services": services, "models": list(config.models), "principals": list(config.keys)})
        return
    print_line()
    print_table(services, empty_text="It declares no service.")


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--service", metavar="NAME", help='Default: the name in FILE, else "chat", or "tools" for MCP.')
@click.option("--kind", type=click.Choice(["model", "mcp"]), help="Default: what FILE describes, else model.")
@click.option("--tables-only", is_flag=True, help="Print only the service, to add to an existing config.")
def import_command(file: BinaryIO, service: str | None, kind: str | None, tables_only: bool) -> None:
    """Print a config with the limits in FILE (- for stdin).

    FILE is JSON: a Databricks rate_limits list, or the serving endpoint or service that contains one.
    """
    data = file.read(_MAX_IMPORT_BYTES + 1)
    try:
        if len(data) > _MAX_IMPORT_BYTES:
            raise ConfigError(f"is over {_MAX_IMPORT_BYTES:,} bytes. Export one endpoint or service.")
        imported = parse_rate_limits(data)
    except ValueError as error:
        raise CommandError(f"{getattr(file, 'name', 'stdin')}: {error}") from None

    is_mcp = kind == "mcp" if kind else imported.is_mcp
    tables = _format_service(service or imported.name or ("tools" if is_mcp else "chat"), is_mcp, imported)
    needs_identity = any(level != ("service",) for level in imported.limits)
    rates = [rate for limit in imported.limits.values() for rate in limit.values()]
    needs_storage = any(isinstance(rate, str) for rate in rates)
    config_text = "\n".join([*[_IDENTITY_TOML] * needs_identity, *[_STORAGE_TOML] * needs_storage, tables])
    load_config(tomllib.loads(config_text))
    click.echo((tables if tables_only else config_text).encode(), nl=False)


def _format_service(name: str, is_mcp: bool, imported: ImportedService) -> str:
    """Return the TOML tables of the service `name`, with one line for each limit."""
    if INVALID_NAME_CHARACTERS.search(name):
        raise CommandError(f"{name!r} cannot be a service name. Pass another with --service.")
    service = tomlkit.table(is_super_table=False)
    if is_mcp:
        service["kind"] = "mcp"
    group_count = sum(level[0] == "groups" for level in imported.limits)
    for key, count in (("max_limits", len(imported.limits)), ("max_group_limits", group_count)):
        if count > getattr(Service(), key):
            service[key] = count
    limits = tomlkit.table(is_super_table=False)
    for level, limit in imported.limits.items():
        rates = tomlkit.inline_table()
        for key, rate in limit.items():
            rates[key] = tomlkit.value(f"{rate:_}") if isinstance(rate, int) else rate
        limits.append(tomlkit.key(level), rates)
    service.add(tomlkit.nl())
    service["limits"] = limits
    return tomlkit.dumps({"services": {name: service}})
