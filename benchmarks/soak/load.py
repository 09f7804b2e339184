"""The soak test's load: requests, disconnects, config edits and management API calls."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from itertools import count, cycle

from yarl import URL

from benchmarks.timing import CHAT_PATH

SECRET = "hush7f3a"
"""A marker that is in every API key and prompt, and in nothing else."""

SERVICES = "chat", "queued", "no-fallback", "exact"
_INVALID_CONFIG_LINES = (
    f'keys.unterminated.key = "{SECRET}',
    f'keys.typo.kye = "{SECRET}"',
    f'keys.array.key = ["{SECRET}"]',
    f'keys.scalar = "{SECRET}"',
    f'endpoints.ftp.url = "ftp://user:{SECRET}@127.0.0.1/"',
)
_PRINCIPALS_PER_VERSION = 50
_CONFIG_TEMPLATE = """
admins = ["admin"]
keys.admin.key = "{secret}-admin"
storage.dir = "state"
endpoints.flapping = {{ url = "{flapping}", api_key = "{secret}-flapping-{key_version}" }}
endpoints.stable = {{ url = "{stable}", api_key = "{secret}-stable", price = {{ input = 1, output = 2 }} }}
models.llama = {{ url = "{stable}", api_key = "{secret}", tokens_per_unit = 10, unit_price = {{ 1 = 60 }} }}
services.chat.route = ["reserved:llama", "flapping", "stable"]
services.chat.limits.default_user.qpm = {qpm}
services.chat.max_wait = 1
services.queued.route = ["flapping", "stable"]
services.queued.max_wait = 2
services.no-fallback.route = ["flapping"]
services.no-fallback.limits.groups.all.requests = "4/second"
services.exact.route = ["stable"]
"""
# These windows are longer than the run, so their final values are its totals.
_SERVICE_TEMPLATE = """
services.{0}.models = ["{0}"]
services.{0}.hold = "max_tokens"
services.{0}.limits.service = {{ requests = "1000000000/day", tokens = "1000000000000/day" }}
"""
# A client disconnects after this number of seconds, or on reading these bytes.
_DISCONNECT_TRIGGERS = {
    "during the request body": 0.05,
    "immediately": 0,
    "before a non-streaming response": 0.1,
    "before the first event": 0.3,
    "mid-stream": b"word",
    "at the last event": b"[DONE]",
}


class LoadGenerator:
    """`counts` has the rows of the report, and `leaks` counts the responses that contained `SECRET`."""

    def __init__(self, config_path, stable_upstream, flapping_upstream):
        self.counts, self.leaks = Counter(), Counter()
        self.response_count = self.internal_error_count = self.exact_success_count = 0
        self.principals = set()
        self.session = self.url = None
        self._config_path = config_path
        self._upstream_urls = {"stable": stable_upstream.url, "flapping": flapping_upstream.url}
        self._rng = random.Random(9)
        self._config_version = 0
        self._write_config()

    async def send_requests(self, rate, stop_event):
        """Start `rate` requests per second until `stop_event` is set, and wait for them to finish."""
        async with asyncio.TaskGroup() as tasks:
            while not stop_event.is_set():
                tasks.create_task(self._send_random_request())
                await asyncio.sleep(self._rng.expovariate(rate))

    async def edit_config(self, stop_event):
        """Alternate invalid and valid edits. Each valid edit adds principals and removes the oldest."""
        for line in cycle(_INVALID_CONFIG_LINES):
            self._write_config(line)
            self.counts["config edits, invalid"] += 1
            await asyncio.sleep(2)
            self._config_version += 1
            self._write_config()
            self.counts["config edits, valid"] += 1
            await asyncio.sleep(2)
            if stop_event.is_set():
                return

    async def manage_resources(self, stop_event):
        """Reserve capacity, and then repeatedly create, update, read and delete services and limits."""
        await self.call_api("POST", "/endpoints", name="dedicated", model="llama", units=500, term_months=1)
        for iteration in count():
            service, principal = f"temporary-{iteration}", self._choose_principal()
            await self.call_api("POST", "/services", name=service, models=[service], route=["stable"])
            await self.call_api("PUT", f"/services/{service}/limits/default_user", qpm=10)
            await self.call_api("PUT", f"/services/chat/limits/users/{principal}", tpm=50_000)
            await self._post_chat(principal, self._generate_body(service))
            for path in ("/usage", "/audit", "/endpoints", "/statements", "/services/chat/metrics"):
                await self.call_api("GET", path)
            await self.call_api("GET", "/services/chat/callers")
            await self._send_request("GET", "/gateway/metrics", "admin")
            await asyncio.sleep(3)
            await self.call_api("DELETE", f"/services/chat/limits/users/{principal}")
            await self.call_api("DELETE", f"/services/{service}")
            if stop_event.is_set():
                return

    async def call_api(self, method, path, **body):
        """Return the JSON response of a management request, or raise if it fails."""
        response, text = await self._send_request(method, f"/gateway/api{path}", "admin", json.dumps(body))
        if not response.ok:
            raise RuntimeError(f"{method} {path} returned {response.status}: {text}")
        self.counts["API reads" if method == "GET" else "API writes"] += 1
        return json.loads(text or "null")

    def _write_config(self, *extra_lines):
        version = self._config_version
        indexes = range(
            max(version - 3, 0) * _PRINCIPALS_PER_VERSION, (version + 1) * _PRINCIPALS_PER_VERSION
        )
        lines = [
            _CONFIG_TEMPLATE.format(
                secret=SECRET, qpm=5 + version % 2, key_version=version // 4, **self._upstream_urls
            ),
            *map(_SERVICE_TEMPLATE.format, SERVICES),
        ]
        for index in indexes:
            group = "all" if index % 2 else index
            lines.append(f'keys.user{index} = {{ key = "{SECRET}-user{index}", groups = ["{group}"] }}')
        self._config_path.with_suffix(".new").write_text("\n".join([*lines, *extra_lines]))
        self._config_path.with_suffix(".new").replace(self._config_path)

    def _choose_principal(self):
        """Return a principal from the previous config version, which the gateway has had time to load."""
        first_index = max(self._config_version - 1, 0) * _PRINCIPALS_PER_VERSION
        return f"user{first_index + self._rng.randrange(_PRINCIPALS_PER_VERSION)}"

    def _generate_body(self, service, *, stream=False, latency=0.02):
        prompt = f"{SECRET} " * self._rng.choice([1, 1, 1, 50, 10_000 if service == "exact" else 200])
        fields = {"model": service, "stream": stream, "max_tokens": 100, "latency": latency}
        return json.dumps({**fields, "messages": [{"role": "user", "content": prompt}]})

    async def _send_random_request(self):
        principal = self._choose_principal()
        service, stream = self._rng.choice(["chat", *SERVICES]), self._rng.choice([True, False])
        self.principals.add(principal)
        sample = self._rng.random()
        if sample < 0.03:
            await self._post_chat(principal, self._generate_body(service)[:-20])
        elif sample < 0.04:
            await self._post_chat("unknown", self._generate_body(service))
        elif sample < 0.3 and service != "exact":
            await self._send_and_disconnect(principal, service)
        else:
            response = await self._post_chat(principal, self._generate_body(service, stream=stream))
            self.counts["streaming requests" if stream else "non-streaming requests"] += 1
            self.exact_success_count += service == "exact" and response.ok

    async def _post_chat(self, principal, body):
        response, text = await self._send_request("POST", f"{CHAT_PATH}?key={SECRET}", principal, body)
        self.counts[f"status {response.status}"] += 1
        self.internal_error_count += "internal_error" in text
        if reason := response.headers.get("x-gateway-overflow"):
            self.counts[f"overflow, {reason}"] += 1
        return response

    async def _send_request(self, method, path, principal, body=None):
        headers = {"authorization": f"Bearer {SECRET}-{principal}", "content-type": "application/json"}
        data = body if method in ("POST", "PUT") else None
        async with self.session.request(method, self.url + path, data=data, headers=headers) as response:
            text = await response.text()
        self.response_count += 1
        if SECRET in f"{response.raw_headers}{text}":
            self.leaks[f"{response.status} from {path.partition('?')[0]}"] += 1
        return response, text

    async def _send_and_disconnect(self, principal, service):
        stage, trigger = self._rng.choice(list(_DISCONNECT_TRIGGERS.items()))
        body = self._generate_body(service, stream=stage != "before a non-streaming response", latency=0.2)
        request = (
            f"POST {CHAT_PATH} HTTP/1.1\r\nhost: soak\r\nauthorization: Bearer {SECRET}-{principal}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        )
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(self.url).port)
        writer.write(request[: -10 if stage == "during the request body" else None].encode())
        if isinstance(trigger, bytes):
            with suppress(TimeoutError, asyncio.IncompleteReadError):  # a denial does not contain `trigger`
                await asyncio.wait_for(reader.readuntil(trigger), 3)
        else:
            await asyncio.sleep(trigger)
        self._rng.choice([writer.close, writer.transport.abort])()
        self.counts[f"disconnects {stage}"] += 1
