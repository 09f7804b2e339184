"""The rules that a config must meet when there is no wrapped app."""

from collections.abc import Iterator

from gateway_middleware.config import Config, Service
from gateway_middleware.config.schema import APP_ENDPOINT, Upstream
from gateway_middleware.errors import ConfigError

_EXAMPLE_URL = 'url = "http://localhost:8001/v1"'


def validate_standalone_config(config: Config, *other_errors: str) -> None:
    """Raise one `ConfigError` for all routed endpoints and models that have no `url`, and `other_errors`."""
    if errors := [*_find_missing_urls(config), *other_errors]:
        raise ConfigError(" ".join([*errors, "A standalone gateway has no app of its own."]))


def validate_serve_config(config: Config) -> None:
    """Validate `config` for `gateway serve`, where no other middleware runs either."""
    identity_error = (
        'identity: "starlette" needs an app\'s AuthenticationMiddleware. '
        'Use [keys], "jwt" or "module:function".'
    )
    validate_standalone_config(config, *([identity_error] if config.identity == "starlette" else []))


def _find_missing_urls(config: Config) -> Iterator[str]:
    routed = {name for service in config.services.values() for name in service.endpoints} - {APP_ENDPOINT}
    upstreams: dict[str, Upstream] = {f"models.{name}": model for name, model in config.models.items()}
    upstreams |= {f"endpoints.{name}": value for name, value in config.endpoints.items() if name in routed}
    for key_path, upstream in upstreams.items():
        if not upstream.url:
            yield f"{key_path}.url: is missing. Set it, as in {_EXAMPLE_URL}."
    for name, service in config.services.items():
        if APP_ENDPOINT in service.endpoints:
            yield f"services.{name}.route: goes to '{APP_ENDPOINT}'. {_suggest_route(config, service)}"


def _suggest_route(config: Config, service: Service) -> str:
    if len(service.endpoints) > 1:
        return f"Remove '{APP_ENDPOINT}' from it, or replace that with an endpoint that has a url."
    if names := [name for name, upstream in config.route_steps.items() if upstream.url]:
        return f"Give it a route of endpoints that have a url: {', '.join(names)}."
    return f'Add [endpoints.NAME] with {_EXAMPLE_URL}, and set route = ["NAME"].'
