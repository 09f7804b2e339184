"""Fixtures that run an example in a subprocess, offline or against a mock provider."""

import asyncio
import os
import subprocess
import sys

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route


class MockProvider:
    """Checks the API key and the model name. It responds with `queued_messages`, and then with `TEXT`."""

    TEXT = "From the provider."

    def __init__(self):
        self.requests = []
        self.queued_messages = []
        self.environment = {"PROVIDER_KEY": "sk-valid", "PROVIDER_MODEL": "provider-model"}

    async def complete_chat(self, request):
        body = await request.json()
        if request.headers.get("authorization") != "Bearer sk-valid":
            return JSONResponse({"error": {"message": "Incorrect API key."}}, 401)
        if body["model"] != "provider-model":
            return JSONResponse({"error": {"message": "No such model."}}, 404)
        self.requests.append(body)
        fields = self.queued_messages.pop(0) if self.queued_messages else {"content": self.TEXT}
        message = {"role": "assistant", **fields}
        usage = {"prompt_tokens": 190, "completion_tokens": 10, "total_tokens": 200}
        return JSONResponse({"choices": [{"index": 0, "message": message}], "usage": usage})


@pytest.fixture
async def provider(serve):
    provider = MockProvider()
    app = Starlette(routes=[Route("/provider/v1/chat/completions", provider.complete_chat, methods=["POST"])])
    provider.environment["PROVIDER_URL"] = f"{await serve(app)}/provider/v1"
    return provider


@pytest.fixture
def examples_directory(request):
    return request.config.rootpath / "examples"


@pytest.fixture
def run_example(examples_directory, tmp_path):
    """An async function that runs `script` and returns its stdout, or its stderr if `expect_failure`."""
    working_directory = tmp_path / "cwd"
    working_directory.mkdir()

    async def run_script(script, *arguments, expect_failure=False, **environment):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PROVIDER_")}
        process = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, examples_directory / script, *arguments],
            cwd=working_directory,
            env=inherited | environment,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert list(working_directory.iterdir()) == []
        assert "sk-" not in process.stdout + process.stderr
        if expect_failure:
            assert process.returncode == 1, process.stdout
            return process.stderr
        assert (process.returncode, process.stderr) == (0, ""), process.stderr
        return process.stdout

    return run_script
