"""Helpers for the tests of an app that uses the gateway."""

from collections.abc import Iterator

from gateway_middleware.asgi.middleware import GatewayMiddleware


def reset(app: object) -> None:
    """Clear the counters, token statistics and circuit breakers of every gateway in `app`.

    Reservations are kept. An app that has served no request yet has nothing to clear.
    """
    for middleware in _find_middleware(app, set()):
        middleware.gateway.reset()


def _find_middleware(app: object, visited_ids: set[int]) -> Iterator[GatewayMiddleware]:
    if app is None or id(app) in visited_ids:
        return
    visited_ids.add(id(app))
    if isinstance(app, GatewayMiddleware):
        yield app
    children = getattr(app, "middleware_stack", None), getattr(app, "app", None), *getattr(app, "routes", ())
    for child in children:
        yield from _find_middleware(child, visited_ids)
