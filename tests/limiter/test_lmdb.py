"""The persistent LMDB store in `storage.dir`."""

import gc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gateway_middleware import ConfigError, Principal
from tests.support.gateway import GatewayHarness

DAILY_LIMITS = {"default_user": {"requests": "5/day", "tokens": "90000/day"}}


def simulate_reboot(directory):
    """Return a copy of `directory` with its snapshot, and a corrupt database from an earlier boot."""
    gc.collect()
    new_directory = directory.with_name("after-reboot")
    (new_directory / "counters").mkdir(parents=True)
    shutil.copy(directory / "counters" / "saved.msgpack", new_directory / "counters")
    (new_directory / "counters" / "live-earlier-boot.mdb").write_bytes(b"torn")
    return new_directory


async def test_counters_survive_a_reboot(start_gateway, tmp_path):
    gateway = await start_gateway({"dir": str(tmp_path / "state")}, DAILY_LIMITS)
    assert await gateway.count_admitted(3) == 3
    await gateway.app.gateway.close()
    directory = simulate_reboot(tmp_path / "state")
    gateway = await start_gateway({"dir": str(directory)}, DAILY_LIMITS)
    assert (await gateway.get_used_tokens(), await gateway.count_admitted(5)) == (30, 2)
    assert not (directory / "counters" / "live-earlier-boot.mdb").exists()


async def test_snapshot_of_version_0_1_is_restored(start_gateway, tmp_path):
    (tmp_path / "counters").mkdir()
    shutil.copy(Path(__file__).with_name("saved-by-0.1.msgpack"), tmp_path / "counters" / "saved.msgpack")
    gateway = await start_gateway({"dir": str(tmp_path)}, DAILY_LIMITS)
    assert (await gateway.get_used_tokens(), await gateway.count_admitted(5)) == (30, 2)


def test_corrupt_snapshot_fails_at_load_and_is_not_deleted(make_gateway, tmp_path):
    snapshot_path = tmp_path / "counters" / "saved.msgpack"
    snapshot_path.parent.mkdir()
    snapshot_path.write_bytes(b"\xc1")
    with pytest.raises(ConfigError, match=r"storage\.dir: cannot read .*Delete it"):
        make_gateway(top_level={"storage": {"dir": str(tmp_path)}})
    assert snapshot_path.read_bytes() == b"\xc1"


def test_uncreatable_directory_fails_at_load(make_gateway, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"storage.*: cannot .*file/state"):
        make_gateway(top_level={"storage": {"dir": str(tmp_path / "file" / "state")}})


async def test_worker_killed_while_holding_the_lock_blocks_no_other_worker(start_gateway, tmp_path):
    gateway = await start_gateway({"dir": str(tmp_path)}, {"service": {"qpm": 3}})
    assert await gateway.count_admitted(1) == 1
    [database_path] = (tmp_path / "counters").glob("live-*.mdb")
    script = (
        "import lmdb, sys; txn = lmdb.open(sys.argv[1], subdir=False, map_size=2**30).begin(write=True);"
        "txn.delete(b'60:s:chat:all'); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, database_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as worker:
        assert worker.stdout.readline() == b"\n"
        worker.kill()
    assert await gateway.count_admitted(5) == 2


async def test_disk_space_of_expired_windows_is_reused(clock, tmp_path):
    names = iter(range(10**6))

    async def identify(connection):
        return Principal(str(next(names)))

    config = {
        "services": {"chat": {"limits": {"default_user": {"qpm": 1}}}},
        "storage": {"dir": str(tmp_path)},
    }
    gateway = GatewayHarness(config, clock=clock, identify=identify)
    sizes = []
    for _ in range(4):
        assert await gateway.count_admitted(1500) == 1500
        clock.advance(100)
        sizes.append(next((tmp_path / "counters").glob("live-*.mdb")).stat().st_size)
    assert sizes[-1] < 1.5 * sizes[0]
    await gateway.app.gateway.close()
