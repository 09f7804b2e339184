"""Start Redis, PostgreSQL and two replicas on loopback without Docker, send them requests, and stop them."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from glob import glob
from pathlib import Path

from try_fleet import exercise_replicas


def find_program(name):
    # Debian keeps PostgreSQL's server programs off the PATH.
    path = shutil.which(name) or max(glob(f"/usr/lib/postgresql/*/bin/{name}"), default=None)
    return path or sys.exit(f"{name} is not installed. On Debian: apt-get install redis-server postgresql")


def start_server(stack, command, **options):
    """Run `command` with a free port appended, until `stack` closes. Return the port once it is listening."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    process = stack.enter_context(
        subprocess.Popen([*command, str(port)], stdout=subprocess.DEVNULL, **options)
    )
    stack.callback(process.terminate)
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return port
        time.sleep(0.1)
    sys.exit(f"{command[0]} exited with status {process.returncode} before it listened on port {port}.")


def start_postgres(stack, password):
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL cannot run as root
    if user:
        shutil.chown(directory, user)
    Path(directory, "password").write_text(password)
    options = {"cwd": directory, "user": user}
    command = [find_program("initdb"), "-D", "data", "-U", "gateway", "-E", "UTF8", "--no-sync"]
    command += ["-A", "scram-sha-256", "--pwfile=password"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    command = [find_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-k", "", "-p"]
    port = start_server(stack, command, stderr=subprocess.DEVNULL, **options)
    return f"postgresql://gateway:{password}@127.0.0.1:{port}/postgres"


def main():
    api_key = secrets.token_urlsafe()
    with ExitStack() as stack:
        redis_port = start_server(
            stack, [find_program("redis-server"), "--bind", "127.0.0.1", "--save", "", "--port"]
        )
        environment = {
            "ADMIN_KEY": api_key,
            "REDIS_URL": f"redis://127.0.0.1:{redis_port}",
            "DATABASE_URL": start_postgres(stack, secrets.token_hex()),
        }
        command = [sys.executable, "-m", "uvicorn", "app:app", "--log-level", "warning", "--port"]
        ports = [
            start_server(stack, command, cwd=Path(__file__).parent, env=os.environ | environment)
            for _ in range(2)
        ]
        exercise_replicas([f"http://127.0.0.1:{port}" for port in ports], api_key)


if __name__ == "__main__":
    main()
