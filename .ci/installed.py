"""Smoke test of the base install. Run it outside the checkout, in an environment without extras."""

import re
import subprocess
import sys
from importlib import metadata, resources
from pathlib import Path

import anyio
import httpx

from gateway_middleware import ConfigError, GatewayMiddleware

MAX_PACKAGES, MAX_MEGABYTES = 45, 120


def check_install_size():
    distributions = [
        distribution
        for distribution in metadata.distributions()
        if distribution.name not in ("pip", "setuptools")
    ]
    files = (Path(file.locate()) for distribution in distributions for file in distribution.files)
    megabytes = sum(file.stat().st_size for file in files if file.exists()) / 10**6
    print(f"The base install is {len(distributions)} packages and {megabytes:.0f} MB.")
    assert len(distributions) <= MAX_PACKAGES
    assert megabytes <= MAX_MEGABYTES
    for package in ("gateway_middleware", "gateway_client"):
        assert resources.files(package).joinpath("py.typed").is_file()


async def check_console_assets():
    config = {"admins": ["erin"], "keys": {"erin": {"key": "secret"}}, "storage": {"dir": "state"}}
    gateway = GatewayMiddleware(None, config)
    headers = {"authorization": "Bearer secret"}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway), headers=headers) as client:
        page = await client.get("http://gateway/gateway/audit")
        page.raise_for_status()
        assets = re.findall(r'(?:href|src)="([^"]+\.(?:css|js)[^"]*)"', page.text)
        assert assets
        for asset in assets:
            (await client.get(page.url.join(asset))).raise_for_status()
    await gateway.gateway.close()


def check_missing_extras():
    jwt_config = {"issuer": "https://example.com", "audience": "api", "jwks_url": "https://example.com/keys"}
    for config in (
        {"storage": {"counters": "redis://127.0.0.1:1"}},
        {"storage": {"ledger": "postgresql://127.0.0.1:1/gateway"}},
        {"identity": "jwt", "jwt": jwt_config},
    ):
        try:
            GatewayMiddleware(None, config)
        except ConfigError as error:
            if "pip install" in str(error):
                continue
            raise
        sys.exit(f"Expected ConfigError for {config}, because its extra is not installed.")


check_install_size()
check_missing_extras()
anyio.run(check_console_assets)
subprocess.run(
    [Path(sys.executable).with_name("gateway"), "demo"], check=True, stdout=subprocess.DEVNULL, timeout=90
)
