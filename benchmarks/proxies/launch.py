"""Server processes with equivalent API keys and limits, and their resource usage. Linux only."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.timing import CHAT_PATH

REPOSITORY_ROOT = Path(__file__).parents[2]
PEERS_VENV = REPOSITORY_ROOT / ".venv-peers"
STARTUP_TIMEOUT_SECONDS = 120
# Loading certificates takes longer than a request, and would be counted in a server's startup time.
HTTP_OPTIONS = {"verify": False, "trust_env": False, "timeout": 60}

# Each variable disables a request that LiteLLM would send to the internet.
LITELLM_OFFLINE_ENVIRONMENT = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY_DISABLED": "True",
    "HF_HUB_OFFLINE": "1",
}


@dataclass
class Server:
    """A running server process."""

    url: str
    pid: int
    launched_at: float
    """By `perf_counter`."""
    log_path: Path

    def post_chat(self, api_key, body):
        headers = {"authorization": f"Bearer {api_key}", "content-type": "application/json"}
        return httpx.post(self.url + CHAT_PATH, content=body, headers=headers, **HTTP_OPTIONS)


def read_cpu_seconds(pid):
    """Return the user and system time of process `pid`, over all its threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_resident_megabytes(pid):
    page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6


def make_api_key(user):
    return f"sk-benchmark-{user}-0123456789abcdef"


def require_litellm():
    """Exit with the installation commands if LiteLLM is missing."""
    if not (PEERS_VENV / "bin/litellm").exists():
        raise SystemExit(
            f"LiteLLM is missing from {PEERS_VENV}. Run `make bench`, or:\n  python3 -m venv .venv-peers\n"
            "  .venv-peers/bin/pip install -r benchmarks/peers-requirements.txt"
        )


def run_upstream():
    return run_server([sys.executable, "-m", "benchmarks.proxies.upstream", "{port}"])


def run_bare_proxy(upstream, user_limits=None, service_limit=None):
    """Run the bare proxy. It ignores the limits, which it accepts to match `run_gateway`'s signature."""
    return run_server([sys.executable, "-m", "benchmarks.proxies.bare", "{port}", upstream.url])


def run_gateway(upstream, user_limits, service_limit=None):
    """Run `gateway serve`. `service_limit` and each value of `user_limits` is a dict of `qpm` and `tpm`."""
    lines = [f'keys.{user}.key = "{make_api_key(user)}"' for user in user_limits]
    lines += [f'endpoints.model = {{ url = "{upstream.url}/v1", api_key = "unused" }}']
    lines += ["[services.chat]", 'models = ["llama-4"]', 'route = ["model"]']
    limits = {"service": service_limit or {}} | {
        f"users.{user}": limit for user, limit in user_limits.items()
    }
    lines += [f"limits.{level}.{key} = {value}" for level in limits for key, value in limits[level].items()]
    command = [Path(sys.executable).with_name("gateway"), "serve", "--port", "{port}"]
    return run_server(command, config="\n".join(lines))


def run_litellm(upstream, user_limits, service_limit=None):
    """Run LiteLLM's proxy, with `user_limits` as key limits and `service_limit` as a team limit."""

    def convert_limit(limit, prefix=""):
        return {f"{prefix}{key.replace('qpm', 'rpm')}_limit": value for key, value in limit.items()}

    team = {"team_id": "everyone", **convert_limit(service_limit, "team_")} if service_limit else {}
    api_keys = {make_api_key(user): convert_limit(limit) | team for user, limit in user_limits.items()}
    environment = {
        **LITELLM_OFFLINE_ENVIRONMENT,
        "LITELLM_MODE": "PRODUCTION",  # otherwise it loads any .env file that it finds
        "BENCHMARK_UPSTREAM": f"{upstream.url}/v1",
        "BENCHMARK_MASTER_KEY": f"sk-{secrets.token_hex(24)}",
        "BENCHMARK_KEYS": json.dumps(api_keys),
    }
    config_path = Path(__file__).with_name("litellm.yaml")
    command = [PEERS_VENV / "bin/litellm", "--config", config_path, "--host", "127.0.0.1", "--port", "{port}"]
    return run_server([*command, "--num_workers", "1"], environment)


@contextmanager
def run_server(command, environment=None, config=""):
    """Run `command` for the duration of the block, with the argument "{port}" replaced by a free port.

    The process inherits only PATH, so that no variable can point it at a proxy or a database.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory, open(f"{directory}/log", "w") as log_file:
        Path(directory, "gateway.toml").write_text(config)
        paths = {"HOME": directory, "TMPDIR": directory, "GATEWAY_CONFIG": f"{directory}/gateway.toml"}
        launched_at = time.perf_counter()
        process = subprocess.Popen(
            [str(port) if argument == "{port}" else argument for argument in command],
            cwd=REPOSITORY_ROOT,
            env={"PATH": os.environ["PATH"], **paths, **(environment or {})},
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
        try:
            while not _is_listening(port):
                if process.poll() is not None or time.perf_counter() > launched_at + STARTUP_TIMEOUT_SECONDS:
                    output = Path(log_file.name).read_text()[-4000:]
                    raise SystemExit(f"{' '.join(map(str, command))} failed to start:\n{output}")
                time.sleep(0.005)
            yield Server(f"http://127.0.0.1:{port}", process.pid, launched_at, Path(log_file.name))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
