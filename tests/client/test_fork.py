"""One client or retry transport in a parent and its forked children, over real connections."""

import asyncio
import gc
import inspect
import os
import pickle
import signal
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import httpx
import httpx2
import pytest
import trustme
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

import gateway_client
import gateway_client.httpx2
from gateway_client import RetryPolicy

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

CHILD_TIMEOUT = 20
KINDS = [f"{api}-{mode}" for api in ("client", "httpx", "httpx2") for mode in ("sync", "async")]


class EchoServer:
    """Echoes the body and the client's port. `/stream` waits for `resume`, and `/deny` sends one 429."""

    def __init__(self):
        self.resume = threading.Event()
        self.denied = threading.Event()

    async def __call__(self, scope, receive, send):
        body = await Request(scope, receive).json()
        response = JSONResponse({"body": body, "port": scope["client"][1]})
        if scope["path"] in ("/stream", "/v1/chat/completions"):
            response = StreamingResponse(self._generate_chunks())
        elif scope["path"] == "/deny" and not self.denied.is_set():
            response = Response(status_code=429, headers={"retry-after": "4"})
            self.denied.set()
        await response(scope, receive, send)

    async def _generate_chunks(self):
        yield b"first"
        while not self.resume.is_set():
            await asyncio.sleep(0.01)
        yield b"last"


class ClientDriver:
    """A blocking interface to each kind of client. An async client gets one event loop per process."""

    def __init__(self, kind, url, make_transport=lambda transport_class: None, retry=None):
        api, mode = kind.split("-")
        prefix = "Async" if mode == "async" else ""
        self.library = httpx2 if api == "httpx2" else httpx
        self._loops = {}
        transport = make_transport(getattr(self.library, f"{prefix}HTTPTransport"))
        if api == "client":
            client_class = getattr(gateway_client, f"{prefix}GatewayClient")
            self.client = client_class(url, transport=transport, retry=retry, timeout=5)
        else:
            module = gateway_client.httpx2 if api == "httpx2" else gateway_client
            transport = getattr(module, f"{prefix}RetryTransport")(transport, retry)
            self.client = getattr(self.library, f"{prefix}Client")(base_url=url, transport=transport)

    def resolve_result(self, result):
        if not inspect.isawaitable(result):
            return result
        if os.getpid() not in self._loops:
            self._loops[os.getpid()] = asyncio.new_event_loop()
        return self._loops[os.getpid()].run_until_complete(result)

    def post(self, body=0, path="/"):
        return self.resolve_result(self.client.request("POST", path, json=body)).json()

    def close(self):
        self.resolve_result(self.client.aclose() if hasattr(self.client, "aclose") else self.client.close())

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()
        if loop := self._loops.get(os.getpid()):
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.close()


def start_child(function):
    """Call `function` in a forked child. Return a function that waits for its result or exception."""
    read_fd, write_fd = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(CHILD_TIMEOUT)
            try:
                result = function()
            except Exception as error:
                result = error
            os.write(write_fd, pickle.dumps(result))
        finally:
            os._exit(0)
    os.close(write_fd)

    def wait_for_result():
        with open(read_fd, "rb") as pipe:
            pickled_result = pipe.read()
        assert os.waitpid(pid, 0)[1] == 0, "the child deadlocked"
        return pickle.loads(pickled_result)

    return wait_for_result


def run_in_child(function):
    return start_child(function)()


def run_in_thread(test):
    """Run a blocking test in a thread, so that the server's event loop keeps running."""

    async def run_test(**fixtures):
        await asyncio.to_thread(test, **fixtures)

    run_test.__signature__ = inspect.signature(test)
    return run_test


@pytest.fixture
def echo_server():
    server = EchoServer()
    yield server
    server.resume.set()


@pytest.fixture
async def url(request, serve, echo_server, tmp_path, monkeypatch):
    options = {}
    if getattr(request, "param", "http") == "https":
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "key.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        options["ssl_certfile"] = tmp_path / "key.pem"
    url = await serve(echo_server, lifespan="off", timeout_keep_alive=60, **options)
    return url.replace("http", "https") if options else url


with_and_without_tls = pytest.mark.parametrize("url", ["http", "https"], indirect=True)


def assert_processes_are_isolated(driver):
    parent_port = driver.post()["port"]

    def post_batch(name):
        return [driver.post(f"{name}-{index}") for index in range(10)]

    def post_batch_and_close(name):
        responses = post_batch(name)
        driver.close()
        gc.collect()
        return responses

    children = {name: start_child(partial(post_batch_and_close, name)) for name in ("a", "b", "c")}
    batches = {"parent": post_batch("parent")} | {name: wait() for name, wait in children.items()}
    for name, responses in batches.items():
        assert not isinstance(responses, Exception), responses
        assert [response["body"] for response in responses] == [f"{name}-{index}" for index in range(10)]
        assert (parent_port in {response["port"] for response in responses}) == (name == "parent")
    assert driver.post("after")["body"] == "after"


@with_and_without_tls
@pytest.mark.parametrize("kind", KINDS)
@run_in_thread
def test_each_process_gets_its_own_responses(kind, url):
    with ClientDriver(kind, url) as driver:
        assert_processes_are_isolated(driver)


@with_and_without_tls
@pytest.mark.parametrize("is_supplied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@run_in_thread
def test_close_in_child_leaves_parent_connection_open(kind, url, is_supplied):
    with ClientDriver(
        kind, url, lambda transport_class: transport_class() if is_supplied else None
    ) as driver:
        port = driver.post()["port"]
        assert run_in_child(driver.close) is None
        assert driver.post()["port"] == port


@run_in_thread
def test_grandchild_does_not_use_child_connection(url):
    with ClientDriver("client-sync", url) as driver:
        parent_port = driver.post()["port"]
        child_port, grandchild_port = run_in_child(
            lambda: (driver.post()["port"], run_in_child(driver.post)["port"])
        )
    assert len({parent_port, child_port, grandchild_port}) == 3


@with_and_without_tls
@pytest.mark.parametrize("kind", KINDS[2:])
@run_in_thread
def test_child_can_neither_read_nor_close_parent_stream(kind, url, echo_server):
    with ClientDriver(kind, url) as driver:
        request = driver.client.build_request("POST", "/stream", json=0)
        response = driver.resolve_result(driver.client.send(request, stream=True))
        read, close = (
            (response.aread, response.aclose) if "async" in kind else (response.read, response.close)
        )
        error = run_in_child(lambda: driver.resolve_result(read()))
        assert isinstance(error, driver.library.ReadError)
        assert "fork" in str(error)
        assert run_in_child(lambda: driver.resolve_result(close())) is None
        echo_server.resume.set()
        assert driver.resolve_result(read()) == b"firstlast"


@run_in_thread
def test_chat_stream_opened_before_fork_raises_stream_error_in_child(url):
    with gateway_client.GatewayClient(url) as client, client.chat_stream("m", "Hello") as stream:
        error = run_in_child(lambda: list(stream))
        assert isinstance(error, gateway_client.StreamError)
        assert "fork" in str(error)


@pytest.mark.parametrize("kind", KINDS)
@run_in_thread
def test_child_does_not_queue_behind_parent_request(kind, url, echo_server):
    with ClientDriver(kind, url) as driver, ThreadPoolExecutor(1) as executor:
        queued_request = executor.submit(driver.post, "parent", "/deny")
        assert echo_server.denied.wait(10)
        time.sleep(0.3)
        assert run_in_child(lambda: driver.post("child", "/deny")["body"]) == "child"
        assert queued_request.result()["body"] == "parent"


@pytest.mark.parametrize("module", ["gateway_client", "http.cookiejar", "httpcore", "limits"])
@run_in_thread
def test_child_does_not_deadlock_on_lock_held_at_fork(url, module):
    """Fork at each point at which a thread is about to release a lock in `module`."""
    results = []

    def fork_before_release(frame, event, function):
        is_release = event == "c_call" and function.__name__ in ("release", "__exit__")
        if is_release and frame.f_globals["__name__"].startswith(module):
            results.append(executor.submit(run_in_child, lambda: driver.post("child")["body"]).result())

    with (
        ClientDriver("client-sync", url, retry=RetryPolicy(pace="1000/second")) as driver,
        ThreadPoolExecutor(1) as executor,
    ):
        driver.post()
        sys.setprofile(fork_before_release)
        try:
            driver.post()
        finally:
            sys.setprofile(None)
    assert set(results) == {"child"}


@with_and_without_tls
@pytest.mark.parametrize("kind", KINDS)
@run_in_thread
def test_transport_factory_is_called_in_each_process(kind, url):
    def make_factory(transport_class):
        return lambda: transport_class(verify=ssl.create_default_context())

    with ClientDriver(kind, url, make_factory) as driver:
        assert_processes_are_isolated(driver)


@with_and_without_tls
@pytest.mark.parametrize("kind", KINDS[::2])
@run_in_thread
def test_idle_supplied_sync_transport_reconnects_in_child(kind, url):
    with ClientDriver(kind, url, lambda transport_class: transport_class()) as driver:
        assert_processes_are_isolated(driver)


@pytest.mark.parametrize("kind", KINDS[1::2])
@run_in_thread
def test_supplied_async_transport_works_in_child_only_if_unused_before_fork(kind, url):
    with ClientDriver(kind, url, lambda transport_class: transport_class()) as driver:
        assert run_in_child(driver.post)["body"] == 0
        port = driver.post()["port"]
        error = run_in_child(driver.post)
        assert isinstance(error, RuntimeError)
        assert "transport=lambda" in str(error)
        assert driver.post()["port"] == port


@run_in_thread
def test_supplied_transport_with_request_in_flight_is_rejected_in_child(url):
    with (
        ClientDriver("httpx-sync", url, lambda transport_class: transport_class()) as driver,
        driver.client.stream("POST", "/stream", json=0),
    ):
        assert isinstance(run_in_child(driver.post), RuntimeError)


@pytest.mark.parametrize(
    "make_transport",
    [gateway_client.RetryTransport, lambda: httpx.MockTransport(lambda request: httpx.Response(200, json=1))],
    ids=["retry", "mock"],
)
@run_in_thread
def test_supplied_transport_with_no_shared_connections_works_in_child(url, make_transport):
    with ClientDriver("client-sync", url, lambda transport_class: make_transport()) as driver:
        driver.post()
        assert not isinstance(run_in_child(driver.post), Exception)


@pytest.mark.parametrize("kind", KINDS[::2])
@run_in_thread
def test_transport_used_by_another_client_reconnects_in_child(kind, url):
    create_shared_transport = cache(lambda transport_class: transport_class())
    with (
        ClientDriver(kind, url, create_shared_transport) as used_driver,
        ClientDriver(kind, url, create_shared_transport) as unused_driver,
    ):
        parent_port = used_driver.post()["port"]
        assert run_in_child(unused_driver.post)["port"] != parent_port
        assert used_driver.post()["port"] == parent_port
