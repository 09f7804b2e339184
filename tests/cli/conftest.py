import asyncio
import shlex

import pytest
from click.testing import CliRunner

from gateway_middleware.cli import main
from tests.support.live_gateway import run_live_gateway


@pytest.fixture(autouse=True)
def _clean_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GATEWAY_URL", "GATEWAY_API_KEY", "GATEWAY_MOUNT", "GATEWAY_CONFIG", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def run():
    """A function that runs a command line, asserts its `exit_code`, and returns click's result."""

    async def run_command(line, *, stdin=None, exit_code=0):
        arguments = shlex.split(line)
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments, stdin, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_command


@pytest.fixture
async def live_gateway(tmp_path, monkeypatch):
    """A running gateway, with its URL and its admin's API key in the environment."""
    async with run_live_gateway(tmp_path) as live_gateway:
        monkeypatch.setenv("GATEWAY_URL", live_gateway.url)
        monkeypatch.setenv("GATEWAY_API_KEY", "alice-key")
        yield live_gateway
