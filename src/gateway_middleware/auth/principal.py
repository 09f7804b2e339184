"""Principals, and matching them against config entries."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import force_setattr

from gateway_middleware.config.schema import DEFAULT_WORKSPACE, PrincipalKind, Workspace


class Principal(Struct, frozen=True, cache_hash=True, gc=False):
    """The identity of a request: a user or a service principal, with its groups."""

    name: str
    groups: Collection[str] = ()
    kind: PrincipalKind = "user"

    def __post_init__(self) -> None:
        # A name of another type would silently fail to match its limits.
        if not isinstance(self.name, str):
            raise TypeError(f"A principal's name must be a str, not {type(self.name).__name__}.")
        if self.kind != "user" and self.kind != "service_principal":
            raise ValueError(f"A principal's kind is 'user' or 'service_principal', not {self.kind!r}.")
        if self.groups != ():
            groups = (self.groups,) if isinstance(self.groups, str) else tuple(dict.fromkeys(self.groups))
            if not all(isinstance(group, str) for group in groups):
                raise TypeError("A principal's groups must be names, each a str.")
            force_setattr(self, "groups", groups)


ANONYMOUS = Principal("anonymous")
"""The principal shared by all unidentified requests."""


class PrincipalMatcher:
    """A membership test for `entries` such as `["alice", "group:research"]`."""

    def __init__(self, entries: Iterable[str]) -> None:
        unique_entries = set(entries)
        self._names = {entry for entry in unique_entries if not entry.startswith("group:")}
        self._groups = {entry.removeprefix("group:") for entry in unique_entries - self._names}

    def __contains__(self, principal: Principal) -> bool:
        return principal.name in self._names or not self._groups.isdisjoint(principal.groups)


class WorkspaceResolver:
    """Maps principals to `workspaces`, which are tried in declaration order."""

    def __init__(self, workspaces: Mapping[str, Workspace]) -> None:
        self._members = [
            (name, PrincipalMatcher(workspace.members)) for name, workspace in workspaces.items()
        ]

    def get_workspace(self, principal: Principal) -> str:
        """Return the first workspace that lists `principal`, or `DEFAULT_WORKSPACE`."""
        return next((name for name, members in self._members if principal in members), DEFAULT_WORKSPACE)
