import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support.clock import wait_until

DEMO_COMMAND = [sys.executable, "-c", "from gateway_middleware.cli import main; main()", "demo"]


def test_demo_reports_served_overflowed_and_retried_requests(tmp_path, unreachable_url):
    process = subprocess.run(
        DEMO_COMMAND,
        env={
            **os.environ,
            "TMPDIR": str(tmp_path),
            "http_proxy": unreachable_url,
            "no_proxy": "",
            "NO_PROXY": "",
        },
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "The model is simulated" in process.stdout
    assert re.findall(r"Coverage is (\d+)", process.stdout) == ["50", "150", "0"]
    for row in (  # principal, requests, reserved, overflowed, 429s retried, failed
        r"alice +8 +8 +0 +0 +0 ",
        r"bob +20 +20 +0 +[1-9]\d* +0 ",
        r"carol +6 +4 +0 +\d+ +2 ",
        r"nightly-etl +40 +\d+ +\d+ \(capacity\) +0 +0 ",
        r"nightly-etl +40 +40 +0 +0 +0 ",
        r"alice +8 +0 +8 \(expired\) +0 +0 ",
    ):
        assert re.search(row, process.stdout), process.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
async def test_serve_runs_a_console_with_live_traffic_until_stopped(tmp_path, no_proxy, stop_signal):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *DEMO_COMMAND, "--serve"]  # a background job
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as demo:
        try:
            output = "".join(demo.stdout.readline() for _ in range(8))
            url, admin_key, _ = re.findall(r"(?:Console|key): +(\S+)", output)
            headers = {"sec-fetch-site": "same-origin"}
            async with httpx.AsyncClient(base_url=url, headers=headers, timeout=60) as browser:
                page = await browser.post("sign-in", data={"key": admin_key}, follow_redirects=True)
                assert "drops to 150 units" in page.text

                async def has_traffic():
                    return "Time to first token" in (await browser.get("services/chat/metrics")).text

                await wait_until(has_traffic, timeout=60)
            demo.send_signal(stop_signal)
            assert (demo.communicate(timeout=30)[1], demo.returncode) == ("", 0)
        finally:
            demo.kill()
    assert list(tmp_path.iterdir()) == []


def test_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        process = subprocess.run(
            [*DEMO_COMMAND, "--serve", "--port", port], capture_output=True, text=True, timeout=60
        )
    assert (process.returncode, f"Cannot listen on port {port}" in process.stderr) == (1, True)
