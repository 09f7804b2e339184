"""A gateway with one reservable model at fictional prices, and fixtures that open it on each database."""

from datetime import UTC, datetime

import pytest

from tests.support.clock import Clock
from tests.support.databases import open_database
from tests.support.gateway import GatewayHarness, make_chat_config

GROUPS = {
    "alice": ["research"],
    "bob": ["research"],
    "carol": ["sales"],
    "dave": ["ml-ops"],
    "erin": ["platform"],
}
ADMIN, MANAGER = "erin", "dave"
LLAMA = {
    "tokens_per_unit": 100,
    "output_weight": 4,
    "cached_weight": 0,
    "unit_price": {"1": 60.00, "3": 51.00},
    "max_units": 500,
    "manage": ["group:ml-ops"],
}


def parse_utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def make_managed_config(ledger, limits=None, *, llama=None, top_level=None, **service):
    """Return a config with a ledger, two workspaces and the reservable model `llama-4`.

    `erin` is the admin, `dave` manages the model and the service, and `alice` and `bob` are in `research`.
    """
    top_level = {
        "admins": ["group:platform"],
        "workspaces": {name: {"members": [f"group:{name}"]} for name in ("research", "sales")},
        "models": {"llama-4": {**LLAMA, **(llama or {})}},
        "storage": {"ledger": ledger},
        **(top_level or {}),
    }
    service = {"route": ["reserved:llama-4"], "manage": ["group:ml-ops"], **service}
    return make_chat_config(limits, groups=GROUPS, top_level=top_level, **service)


class ManagedGateway(GatewayHarness):
    def request_api(self, method, path, body=b"", *, principal=ADMIN, **options):
        path, _, query = path.partition("?")
        return self.request(
            f"/gateway/api{path}", body, method=method, principal=principal, query=query, **options
        )

    async def request_json(self, *args, **options):
        """Send a management API request, assert that it succeeds, and return its JSON body or None."""
        response = await self.request_api(*args, **options)
        assert response.status < 300, response
        return response.json if response.body else None

    async def list_items(self, path, **options):
        return (await self.request_json("GET", path, **options))["items"]

    async def reserve_capacity(self, units=50, term_months=1, workspace="research", **options):
        """Create the endpoint `WORKSPACE-llama`, and return its first reservation."""
        order = {"units": units, "term_months": term_months, "workspace": workspace}
        endpoint = await self.request_json(
            "POST", "/endpoints", {"name": f"{workspace}-llama", "model": "llama-4", **order}, **options
        )
        return endpoint["reservations"][0]

    def create_reservation(
        self, units=50, term_months=1, *, endpoint="research-llama", principal=ADMIN, headers=None, **fields
    ):
        order = {"units": units, "term_months": term_months, **fields}
        return self.request_api(
            "POST", f"/endpoints/{endpoint}/reservations", order, principal=principal, headers=headers
        )

    async def get_coverage(self, name="research-llama"):
        return (await self.request_json("GET", f"/endpoints/{name}"))["coverage"]

    async def dump_state(self):
        """Return all endpoints, reservations, services and audit entries, for before/after comparison."""
        return [
            await self.list_items(path) for path in ("/endpoints", "/reservations", "/services", "/audit")
        ]


def get_status_and_code(response):
    return response.status, response.error["code"]


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    return open_database(request.param, tmp_path, request.config)


@pytest.fixture
def clock():
    return Clock(parse_utc("2027-01-15T09:00:00"))


@pytest.fixture
async def open_managed_gateway(database, clock, model):
    """A factory of workers on `database`. It takes `config` or the arguments of `make_managed_config`."""
    gateways = []

    def open_gateway(*args, config=None, identify=None, **options):
        config = config or make_managed_config(database.url, *args, **options)
        gateways.append(ManagedGateway(config, model=model, clock=clock, identify=identify))
        return gateways[-1]

    yield open_gateway
    for managed_gateway in gateways:
        await managed_gateway.app.gateway.close()


@pytest.fixture
def managed_gateway(open_managed_gateway):
    return open_managed_gateway()
