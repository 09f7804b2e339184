from tests.support.managed_gateway import clock, database, managed_gateway, open_managed_gateway
from tests.support.traffic import budgeted_gateway, priced_gateway

__all__ = [
    "budgeted_gateway",
    "clock",
    "database",
    "managed_gateway",
    "open_managed_gateway",
    "priced_gateway",
]
