"""One client, shared by many threads or tasks, over real connections."""

import asyncio
import gc
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway_client import AsyncGatewayClient, AsyncRetryTransport, GatewayClient, RetryTransport, _pool
from gateway_client._transport import read_environment_proxies


async def echo_app(scope, receive, send):
    body = await Request(scope, receive).json()
    document = {"body": body, "port": scope["client"][1], "target": scope["raw_path"].decode()}
    await JSONResponse(document)(scope, receive, send)


@pytest.fixture(params=["client", "transport"])
async def post(request, serve):
    url = await serve(echo_app)
    if request.param == "client":
        with GatewayClient(url) as client:
            yield lambda body: client.request("POST", "/", json=body).json()
    else:
        with httpx.Client(transport=RetryTransport(), timeout=30) as client:
            yield lambda body: client.post(url, json=body).json()


@pytest.fixture
def short_switch_interval():
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(original_interval)


async def test_concurrent_threads_do_not_close_each_others_connections(post, short_switch_interval):
    def send_burst():
        with ThreadPoolExecutor(40) as executor:
            return [response["body"] for response in executor.map(post, range(2500))]

    assert await asyncio.to_thread(send_burst) == list(range(2500))


async def test_connection_is_reused_across_threads(post):
    ports = set()
    for _ in range(3):
        with ThreadPoolExecutor(1) as executor:
            ports.add((await asyncio.wrap_future(executor.submit(post, 0)))["port"])
    assert len(ports) == 1


async def test_environment_proxy_is_used(serve, unreachable_url, monkeypatch):
    monkeypatch.setenv("http_proxy", await serve(echo_app))
    monkeypatch.setenv("no_proxy", "")
    with GatewayClient(unreachable_url) as client:
        response = await asyncio.to_thread(client.request, "POST", "/there", json=1)
    assert response.json()["target"].endswith("/there")


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize("mode", ["sync", "async"])
async def test_concurrent_requests_keep_their_connections_alive(
    serve, unreachable_url, monkeypatch, mode, proxied
):
    """One shared httpx pool would close all but 20 of these between the bursts."""
    barrier = asyncio.Barrier(30)

    async def barrier_app(scope, receive, send):
        await barrier.wait()
        await echo_app(scope, receive, send)

    url = await serve(barrier_app, lifespan="off")
    if proxied:
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "")
        url = unreachable_url

    async def collect_ports(send_request):
        responses = [*await asyncio.gather(*(send_request() for _ in range(30)))]
        responses += await asyncio.gather(*(send_request() for _ in range(30)))
        return {response.json()["port"] for response in responses}

    if mode == "async":
        async with AsyncGatewayClient(url) as client:
            client_ports = await collect_ports(lambda: client.request("POST", "/", json=1))
    else:
        with GatewayClient(url) as client, ThreadPoolExecutor(30) as executor:
            client_ports = await collect_ports(
                lambda: asyncio.wrap_future(executor.submit(client.request, "POST", "/", json=1))
            )
    assert len(client_ports) == 30


def get_socket(response):
    return response.extensions["network_stream"].get_extra_info("socket")


def count_open_sockets(sockets):
    return sum(sock.fileno() >= 0 for sock in sockets)


def open_streams(client, url, count):
    return [client.send(client.build_request("POST", url, json=1), stream=True) for _ in range(count)]


async def test_idle_connections_are_bounded_expire_and_close_with_client(serve, monkeypatch):
    url, monotonic = await serve(echo_app), time.monotonic
    monkeypatch.setattr(_pool, "MAX_IDLE_TRANSPORTS", 20)

    def count_open_sockets_per_step():
        with httpx.Client(transport=RetryTransport()) as client:
            responses = open_streams(client, url, 30)
            sockets = [get_socket(response) for response in responses]
            for response in responses[:25]:
                response.read()
            yield count_open_sockets(sockets)
            monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 4.1)
            responses[25].read()
            yield count_open_sockets(sockets)
        yield count_open_sockets(sockets)

    assert await asyncio.to_thread(list, count_open_sockets_per_step()) == [20 + 5, 5, 0]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_abandoned_stream_releases_its_connection(serve):
    url = await serve(echo_app)
    with httpx.Client(transport=RetryTransport()) as client:
        responses = await asyncio.to_thread(open_streams, client, url, 3)
        sockets = weakref.WeakSet(map(get_socket, responses))
        assert len(sockets) == 3
        responses.clear()
        gc.collect()
        assert not sockets


async def test_tasks_beyond_max_connections_wait_for_one(serve, monkeypatch):
    monkeypatch.setattr(_pool, "MAX_ASYNC_TRANSPORTS", 3)
    url, limits = await serve(echo_app), httpx.Limits(max_connections=5, keepalive_expiry=4)
    transport = AsyncRetryTransport(_pool.AsyncPerRequestPoolTransport(limits))
    async with httpx.AsyncClient(transport=transport) as client:
        responses = await asyncio.gather(*(client.post(url, json=index) for index in range(40)))
    assert [response.json()["body"] for response in responses] == list(range(40))
    assert len({response.json()["port"] for response in responses}) == 5


@pytest.mark.parametrize("proxy_variable", ["http_proxy", "https_proxy", "all_proxy"])
@pytest.mark.parametrize(
    "bypassed_hosts",
    ["", "*", "127.0.0.1", "::1, 127.0.0.1/8", "localhost", ".example.com", "http://127.0.0.1"],
)
async def test_proxy_selection_matches_httpx(serve, monkeypatch, proxy_variable, bypassed_hosts):
    url, proxy_url = (
        await serve(JSONResponse("direct"), lifespan="off"),
        await serve(JSONResponse("proxy"), lifespan="off"),
    )
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy_url.removeprefix("http://") if name == proxy_variable else "")
    monkeypatch.setenv("no_proxy", bypassed_hosts)
    monkeypatch.delenv("NO_PROXY", raising=False)
    async with AsyncGatewayClient(url) as client, httpx.AsyncClient() as httpx_client:
        assert (await client.request("GET", "/")).json() == (await httpx_client.get(url)).json()


def test_no_proxy_domains_include_their_subdomains(monkeypatch):
    monkeypatch.setenv("no_proxy", "example.com, .example.org, localhost, ::1")
    assert [pattern for pattern, url in read_environment_proxies().items() if url is None] == [
        "all://*example.com",
        "all://*.example.org",
        "all://localhost",
        "all://[::1]",
    ]
