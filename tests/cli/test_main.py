import subprocess
import sys

import pytest
from starlette.applications import Starlette

from gateway_middleware.cli import COMMANDS


def get_imported_modules(*arguments):
    script = "import sys, gateway_middleware.cli as c; c.main(standalone_mode=False); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    return set(process.stdout.splitlines()[-1].split())


def test_help_imports_no_subcommand():
    assert not get_imported_modules("--help") & {
        "gateway_client",
        "rich",
        "tomlkit",
        "gateway_middleware.config",
    }


def test_client_command_imports_no_server_module():
    modules = get_imported_modules("reservations", "--help")
    assert "gateway_client" in modules
    assert not modules & {"gateway_middleware.asgi.middleware", "aiohttp", "sqlalchemy", "uvicorn"}


@pytest.mark.parametrize("name", COMMANDS)
async def test_each_listed_command_has_help(run, name):
    assert f"  {name} " in (await run("--help")).stdout
    assert f"Usage: gateway {name}" in (await run(f"{name} --help")).stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("output", "No such command"),
        ("reservation", "Did you mean 'reservations'?"),
        ("endpoints list", "GATEWAY_URL"),
        ("endpoints list --url localhost", "must look like"),
    ],
)
async def test_usage_error_exits_with_2(run, line, message):
    assert message in (await run(line, exit_code=2)).stderr


async def test_unreachable_gateway_prints_one_line_and_exits_with_3(run, unreachable_url):
    result = await run(f"endpoints list --json --url {unreachable_url}", exit_code=3)
    (line,) = result.stderr.splitlines()
    assert "could not connect" in line
    assert result.stdout == ""


async def test_unknown_key_is_rejected_and_not_printed(run, live_gateway):
    (line,) = (await run("endpoints list --api-key mistyped", exit_code=1)).stderr.splitlines()
    assert "GATEWAY_API_KEY" in line
    assert "mistyped" not in line


async def test_missing_management_api_error_names_the_options(run, serve):
    assert "--mount" in (await run(f"models --url {await serve(Starlette())}", exit_code=1)).stderr
