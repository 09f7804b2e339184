"""Real servers under concurrent load."""

import asyncio
import os
import socket
import stat
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.support.processes import (
    ServerProcess,
    build_gunicorn_command,
    build_uvicorn_command,
    send_concurrent_requests,
)
from tests.support.redis import find_free_port, poll_until

LIMIT_CONFIG = "[services.chat.limits]\nservice = { qpm = 200 }\n"
DIRECTORY_CONFIG = LIMIT_CONFIG + '[storage]\ndir = "state"\n'


def list_database_files(directory):
    return list(directory.glob("gateway-middleware-*/*/*.mdb"))


@pytest.mark.parametrize(
    "command",
    [build_uvicorn_command(4), build_gunicorn_command(4), build_gunicorn_command(4, "--preload")],
    ids=["uvicorn", "gunicorn", "preload"],
)
async def test_four_workers_enforce_one_limit(command, tmp_path):
    with ServerProcess(command, LIMIT_CONFIG, tmp_path, workers=4) as server:
        statuses, worker_pids = await send_concurrent_requests([server], 600)
    assert statuses == {200: 200, 429: 400}
    assert len(worker_pids) > 1
    [database_file] = list_database_files(tmp_path)
    assert [
        stat.S_IMODE(path.stat().st_mode)
        for path in (database_file, database_file.parent, database_file.parent.parent)
    ] == [
        0o600,
        0o700,
        0o700,
    ]


async def test_separate_servers_share_no_counters_and_stale_directories_are_deleted(tmp_path):
    with (
        ServerProcess(build_uvicorn_command(2), LIMIT_CONFIG, tmp_path, workers=2) as first,
        ServerProcess(build_uvicorn_command(2), LIMIT_CONFIG, tmp_path, workers=2) as second,
    ):
        assert (await send_concurrent_requests([first, second], 500))[0] == {200: 400, 429: 100}
        assert len(list_database_files(tmp_path)) == 2
        first.stop()
    with ServerProcess(build_uvicorn_command(2), LIMIT_CONFIG, tmp_path, workers=2) as restarted:
        assert (await send_concurrent_requests([restarted], 10))[0] == {200: 10}
        assert len(list_database_files(tmp_path)) == 1


async def test_startup_fails_when_the_temporary_directory_is_not_private(tmp_path):
    (tmp_path / f"gateway-middleware-{os.getuid()}").mkdir(mode=0o755)
    server = ServerProcess(build_uvicorn_command(2), LIMIT_CONFIG, tmp_path)
    try:
        poll_until(lambda: "startup failed" in server.log.read_text(), timeout=60)
    finally:
        server.kill()
    assert "Set storage.dir" in server.log.read_text()


async def test_single_worker_writes_no_files(tmp_path):
    with ServerProcess(build_uvicorn_command(1), LIMIT_CONFIG, tmp_path) as server:
        assert (await send_concurrent_requests([server], 210))[0] == {200: 200, 429: 10}
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".log", ".toml"]


async def test_counters_in_storage_dir_survive_sigkill(tmp_path):
    with ServerProcess(
        build_gunicorn_command(2, "--preload"), DIRECTORY_CONFIG, tmp_path, workers=2
    ) as server:
        assert (await send_concurrent_requests([server], 150))[0] == {200: 150}
    with ServerProcess(build_uvicorn_command(1), DIRECTORY_CONFIG, tmp_path) as server:
        assert (await send_concurrent_requests([server], 150))[0] == {200: 50, 429: 100}


async def test_three_instances_on_redis_enforce_one_limit(tmp_path, private_redis):
    config = f'{LIMIT_CONFIG}[storage]\ncounters = "{private_redis.url}"\ntimeout = 2\n'
    with ExitStack() as stack:
        servers = [
            stack.enter_context(ServerProcess(build_uvicorn_command(1), config, tmp_path)) for _ in range(3)
        ]
        statuses, worker_pids = await send_concurrent_requests(servers, 600)
    assert (statuses, len(worker_pids)) == ({200: 200, 429: 400}, 3)


async def test_graceful_shutdown_settles_requests_in_flight(tmp_path, private_redis):
    config = (
        LIMIT_CONFIG.replace("qpm = 200", "tpm = 9000")
        + f'[storage]\ncounters = "{private_redis.url}"\ntimeout = 2\n'
    )
    with ServerProcess(build_uvicorn_command(1), config, tmp_path) as server:
        requests = asyncio.create_task(send_concurrent_requests([server], 3, delay=0.6))
        while not private_redis.client.exists("{gateway}:60:s:chat:all"):
            await asyncio.sleep(0.01)
        await asyncio.to_thread(server.stop)
        assert (await requests)[0] == {200: 3}
    with ServerProcess(build_uvicorn_command(1), config, tmp_path) as server:
        oversized_response = httpx.post(
            f"{server.url}/v1/chat/completions", json={"prompt": "word " * 50_000}, trust_env=False
        )
    assert oversized_response.json()["error"]["used"] == 21


@pytest.mark.parametrize(
    "start_methods", [("spawn", "spawn"), ("forkserver", "forkserver"), ("fork", "forkserver")], ids="-".join
)
async def test_servers_started_by_multiprocessing_enforce_one_limit(start_methods, tmp_path):
    port = find_free_port()
    command = [
        "tests.limiter.multiprocessing_servers",
        start_methods[0] + ":{port}",
        f"{start_methods[1]}:{port}",
    ]
    with ServerProcess(command, LIMIT_CONFIG.replace("200", "5"), tmp_path, workers=2) as first:
        poll_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        second = SimpleNamespace(url=f"http://127.0.0.1:{port}")
        assert (await send_concurrent_requests([first], 3))[0] == {200: 3}
        assert (await send_concurrent_requests([second], 7))[0] == {200: 2, 429: 5}


@pytest.mark.parametrize(
    "command", [build_uvicorn_command(1), build_gunicorn_command(1)], ids=["uvicorn", "gunicorn"]
)
async def test_subprocesses_that_inherit_the_gunicorn_environment_share_no_counters(
    command, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERVER_SOFTWARE", "gunicorn/27.0.1")
    config = LIMIT_CONFIG.replace("200", "5")
    with (
        ServerProcess(command, config, tmp_path) as first,
        ServerProcess(command, config, tmp_path) as second,
    ):
        assert (await send_concurrent_requests([first, second], 12))[0] == {200: 10, 429: 2}
