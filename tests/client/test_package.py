"""The package's public surface: its exports, its import cost and its static types."""

import importlib
import pkgutil
import re
import subprocess
import sys
import textwrap

import gateway_client
import gateway_client.wire
from gateway_client.retry.headers import parse_retry_after
from gateway_client.wire.base import Page, ResponseBody


def find_subclasses(base_class):
    subclasses = {
        child for child in base_class.__subclasses__() if child.__module__.startswith("gateway_client.")
    }
    return subclasses.union(*map(find_subclasses, subclasses))


def test_every_error_and_response_type_is_exported():
    for module in pkgutil.iter_modules(gateway_client.wire.__path__, "gateway_client.wire."):
        importlib.import_module(module.name)
    expected = (find_subclasses(gateway_client.GatewayError) | find_subclasses(ResponseBody)) - {Page}
    assert {gateway_client.Budget, gateway_client.BudgetExceededError} <= expected
    assert expected - {getattr(gateway_client, name) for name in gateway_client.__all__} == set()


def test_mypy_infers_chat_and_request_types_in_both_clients():
    program = """
        from typing import assert_type
        import httpx
        from gateway_client import AsyncGatewayClient, ChatReply, GatewayClient

        async def use_clients(sync_client: GatewayClient, async_client: AsyncGatewayClient) -> None:
            assert_type(sync_client.chat("m", "Hello", seed=1), ChatReply)
            assert_type(await async_client.chat(model="m", messages="Hello"), ChatReply)
            assert_type(await async_client.request("GET", "/"), httpx.Response)
            async for text in async_client.chat_stream("m", "Hello"):
                assert_type(text, str)
            sync_client.chat(1, "Hello")  # type: ignore[arg-type]
            await async_client.request("GET")  # type: ignore[call-arg]
            GatewayClient(transport=httpx.AsyncHTTPTransport())  # type: ignore[arg-type]
    """
    # In this process, mypy would change the recursion limit and the garbage collector for later tests.
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "-c", textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_importing_client_does_not_load_optional_modules():
    program = (
        "import sys, httpx; old = set(sys.modules); from gateway_client import *; "
        "print(*set(sys.modules) - old)"
    )
    loaded_modules = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    lazy_modules = {"gateway_middleware", "starlette", "aiohttp", "limits", "tenacity", "httpx2", "anyio"}
    assert "gateway_client" in loaded_modules.split()
    assert not lazy_modules & set(loaded_modules.split())


RETURN_TYPES = {
    'models.estimate("m", requests_per_minute=1, input_tokens=1, output_tokens=1)': "gc.Estimate",
    'endpoints.get("e")': "gc.Endpoint",
    'endpoints.create("e", model="m", units=50, term_months=1)': "gc.Endpoint",
    'endpoints.delete("e")': "None",
    'reservations.get("r")': "gc.Reservation",
    'reservations.create("e", units=50, term_months=1)': "gc.Reservation",
    'reservations.renew("r")': "gc.Reservation",
    'services.get("s")': "gc.Service",
    'services.create("s", route=["app"])': "gc.Service",
    'services.update("s", query=None)': "gc.Service",
    'services.delete("s")': "None",
    'limits.list("s")': "tuple[gc.Limit, ...]",
    'limits.set("s", user="bob", tpm=1)': "gc.Limit",
    'limits.delete("s", group="g")': "None",
    'limits.quota("s")': "gc.Quota",
    'limits.clear("s")': "None",
}
ITEM_TYPES = {
    "models.list()": "gc.Model",
    "endpoints.list()": "gc.Endpoint",
    'reservations.list("e")': "gc.Reservation",
    "services.list()": "gc.Service",
    "audit.list()": "gc.AuditEntry",
}
INVALID_CALLS = [
    'reservations.create("e", units="50", term_months=1)',
    'reservations.create("e", units=50)',
    'reservations.cancel("r")',
    'reservations.list(status="cancelled")',
    'limits.set("s", usr="bob")',
    'services.update("s", hold="forever")',
]


def test_mypy_infers_management_types_and_reports_errors_in_both_clients(tmp_path, request):
    lines = [
        "from collections.abc import Iterator",
        "from datetime import datetime",
        "from decimal import Decimal",
        "from typing import assert_type",
        "import gateway_client as gc",
        "async def use_clients(sync_client: gc.GatewayClient, async_client: gc.AsyncGatewayClient) -> None:",
        '    assert_type(sync_client.reservations.get("r").total_price, Decimal)',
        '    assert_type((await async_client.reservations.get("r")).expires_at, datetime)',
    ]
    for call, expected_type in RETURN_TYPES.items():
        lines += [
            f"    assert_type({client}.{call}, {expected_type})"
            for client in ("sync_client", "await async_client")
        ]
    for call, expected_type in ITEM_TYPES.items():
        lines += [
            f"    assert_type(sync_client.{call}, Iterator[{expected_type}])",
            f"    assert_type(await async_client.{call}, list[{expected_type}])",
            f"    assert_type([item async for item in async_client.{call}], list[{expected_type}])",
        ]
    valid_line_count = len(lines)
    lines += [
        f"    {client}.{call}" for call in INVALID_CALLS for client in ("sync_client", "await async_client")
    ]
    (tmp_path / "use.py").write_text("\n".join(lines))

    cache = request.config.rootpath / ".mypy_cache" / "client-types"
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", cache, "use.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    error_lines = {int(number) for number in re.findall(r"^use\.py:(\d+): error", report, re.MULTILINE)}
    assert error_lines == set(range(valid_line_count + 1, len(lines) + 1)), report


def test_wire_types_and_header_parsing_do_not_load_httpx():
    modules = pkgutil.iter_modules(gateway_client.wire.__path__, "gateway_client.wire.")
    names = ", ".join([*(module.name for module in modules), parse_retry_after.__module__])
    program = f"import sys, {names}; assert 'httpx' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_lazy_exports_are_listed_and_unknown_names_raise():
    assert set(gateway_client.__all__) <= set(dir(gateway_client))
    assert not hasattr(gateway_client, "UnknownName")
