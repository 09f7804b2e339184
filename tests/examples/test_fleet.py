import subprocess
import sys
from pathlib import Path

from tests.support.programs import require_program


def test_two_replicas_serve_one_reservation_under_one_limit(no_proxy):
    require_program("redis-server")
    require_program("initdb")
    script = Path(__file__).parents[2] / "examples" / "fleet" / "run_locally.py"
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert process.stdout.splitlines()[-2:] == ["20 served by llama", "10 denied"], process.stderr
