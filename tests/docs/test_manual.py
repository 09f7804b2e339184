"""The README and the manual: code blocks run, config blocks load, and relative links resolve."""

import asyncio
import re
import shlex
import tomllib
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner

from gateway_client import GatewayClient
from gateway_middleware import GatewayMiddleware
from gateway_middleware.cli import main
from gateway_middleware.config import load_config
from tests.support.formats import CHAT_PATH, make_chat_request, make_chat_stream, make_completion
from tests.support.model import MockModel

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
CODE_FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def extract_code_blocks(page, language):
    return [
        text for block_language, text in CODE_FENCE.findall(page.read_text()) if block_language == language
    ]


def parametrize_code_blocks(language):
    blocks_by_id = {
        f"{page.relative_to(ROOT)}-{number}": text
        for page in PAGES
        for number, text in enumerate(extract_code_blocks(page, language), 1)
    }
    return pytest.mark.parametrize("block", blocks_by_id.values(), ids=blocks_by_id)


def run_cli(*arguments):
    result = CliRunner().invoke(main, arguments, "y\n", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


class StreamAwareModel(MockModel):
    """A mock model that streams its response if the request sets `stream`."""

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        request = await receive()
        self.enqueue_responses(
            make_chat_stream() if re.search(rb'"stream": ?true', request["body"]) else make_completion()
        )
        pending = [request]

        async def replay_receive():
            return pending.pop() if pending else await receive()

        return await super().__call__(scope, replay_receive, send)


@pytest.fixture
async def gateway_url(tmp_path, monkeypatch, serve):
    """The URL of a gateway on the config from `gateway init`, which is in the working directory."""
    monkeypatch.chdir(tmp_path)
    key = run_cli("init").splitlines()[0]
    url = await serve(GatewayMiddleware(StreamAwareModel(make_completion()), "gateway.toml"))
    for name, value in {"GATEWAY_URL": url, "GATEWAY_API_KEY": key, "ALICE_KEY": key}.items():
        monkeypatch.setenv(name, value)
    return url


@parametrize_code_blocks("toml")
def test_toml_block_loads_as_config(block, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", block):
        monkeypatch.setenv(name, f"the-value-of-{name}")
    monkeypatch.chdir(tmp_path)
    documented_config = tomllib.loads(block)
    # A block that shows only some tables is merged with the other required tables.
    base_config = {"services": {"chat": {}}, "storage": {"dir": "."}}
    if "identity" not in documented_config:
        base_config["keys"] = {"someone": {"key": "a-key"}}
    config = load_config(base_config | documented_config)
    assert set(config.services) >= set(documented_config.get("services", ["chat"]))


@parametrize_code_blocks("python")
async def test_python_block_runs_and_its_app_starts(block, gateway_url, serve, capsys):
    if "create_app" in block:
        config = Path("gateway.toml")
        text = config.read_text().replace(', "app"]', "]").replace("# url = ", "url = ", 1)
        config.write_text(text.replace("http://localhost:8001", gateway_url))
    with GatewayClient() as gateway:
        namespace = {"gateway": gateway, "__name__": "manual"}
        await asyncio.to_thread(exec, block.replace("http://localhost:8000", gateway_url), namespace)
    assert bool(capsys.readouterr().out) == ("print(" in block)
    if "app" in namespace:
        async with httpx.AsyncClient(base_url=await serve(namespace["app"], lifespan="on")) as http_client:
            assert (await http_client.get("/nothing-here")).status_code in (401, 404)


async def test_readme_app_config_and_client_work_together(tmp_path, monkeypatch, serve, upstream, capsys):
    readme = ROOT / "README.md"
    [config], [server_code, client_code] = (
        extract_code_blocks(readme, "toml"),
        extract_code_blocks(readme, "python"),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ALICE_KEY", "alice-key")
    monkeypatch.setenv("PROVIDER_KEY", "provider-key")
    Path("gateway.toml").write_text(config.replace("https://api.example.com", upstream.url))
    namespace = {}
    exec(server_code, namespace)
    namespace["app"].mount("/", MockModel(make_completion(text="From the app")))
    url = await serve(namespace["app"])

    await asyncio.to_thread(exec, client_code.replace("http://localhost:8000", url), {})
    assert re.fullmatch(r"From the app .* app\n", capsys.readouterr().out)
    async with httpx.AsyncClient(base_url=url) as http_client:
        assert (await http_client.post(CHAT_PATH, json=make_chat_request())).status_code == 401


async def test_first_cli_reference_example_runs(gateway_url):
    lines = extract_code_blocks(ROOT / "docs/cli.md", "sh")[0].splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("gateway ")]
    assert commands[0] == ["init"]  # the `gateway_url` fixture has run it
    assert len(commands) > 3
    for arguments in commands[1:]:
        assert await asyncio.to_thread(run_cli, *arguments)


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE_FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in extract_anchors(target)):
            broken_links.append(link)
    assert broken_links == []
