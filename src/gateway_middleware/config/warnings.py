"""Warnings about config entries that are valid but have no effect."""

from collections.abc import Iterable, Iterator

from gateway_middleware.config.schema import Config


def collect_config_warnings(config: Config) -> Iterator[str]:
    """Yield a warning for each entry of `config` without effect. It may be for later use, so it is valid."""
    if not config.services:
        yield "services: there are none, so no request is limited."
    routed_endpoints = {name for service in config.services.values() for name in service.endpoints}
    for name in sorted(config.endpoints.keys() - routed_endpoints):
        yield f"endpoints.{name}: is on no route in this file."
    if config.identity_source == "keys":
        yield from _warn_unknown_principals(config)


class KeyPrincipals:
    """The principals and groups in a config's `[keys]`. Only meaningful with `identity = "keys"`."""

    def __init__(self, config: Config) -> None:
        groups = {group for key in config.keys.values() for group in key.groups}
        self._entries = {*config.keys, *(f"group:{group}" for group in groups)}
        self._names_by_level = {
            "users": {name for name, key in config.keys.items() if key.kind == "user"},
            "service_principals": {name for name, key in config.keys.items() if key.kind != "user"},
            "groups": groups,
            "per_member": groups,
        }

    def is_unmatched_limit(self, level: str, name: str) -> bool:
        """Return whether a limit for `name` at `level` applies to no principal in `[keys]`."""
        return level in self._names_by_level and name not in self._names_by_level[level]

    def get_unmatched_entries(self, entries: Iterable[str] | None) -> list[str]:
        """Return the `entries` of a list such as `query` that match no principal in `[keys]`."""
        return [entry for entry in entries or () if entry not in self._entries]


def _warn_unknown_principals(config: Config) -> Iterator[str]:
    key_principals = KeyPrincipals(config)
    principal_lists = {key: getattr(config, key) for key in ("admins", "viewers", "scrapers")}
    for name, workspace in config.workspaces.items():
        principal_lists[f"workspaces.{name}.members"] = workspace.members
    principal_lists |= {f"models.{name}.manage": model.manage for name, model in config.models.items()}
    for name, service in config.services.items():
        for key in ("query", "manage", "critical"):
            principal_lists[f"services.{name}.{key}"] = getattr(service, key)
        for key, _ in service.limits.iter_limits():
            level, _dot, principal = key.partition(".")
            if key_principals.is_unmatched_limit(level, principal):
                yield f"services.{name}.limits.{key}: matches no principal in [keys]."
    for key_path, entries in principal_lists.items():
        for entry in key_principals.get_unmatched_entries(entries):
            yield f"{key_path}: {entry!r} matches no principal in [keys]."
