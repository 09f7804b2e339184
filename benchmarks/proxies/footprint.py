"""The install footprint of a requirement: its transitive dependencies and their size."""

from importlib.metadata import distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def measure_footprint(specifier, venv):
    """Return the number of packages that `specifier` requires in `venv`, and their megabytes on disk."""
    search_path = [str(directory) for directory in venv.glob("lib/python*/site-packages")]
    installed = {canonicalize_name(package.name): package for package in distributions(path=search_path)}
    visited = set()

    def visit_requirement(requirement):
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited:
                visited.add((name, extra))
                for dependency in map(Requirement, installed[name].requires or ()):
                    if not dependency.marker or dependency.marker.evaluate({"extra": extra}):
                        visit_requirement(dependency)

    visit_requirement(Requirement(specifier))
    names = {name for name, _ in visited}
    files = {file.locate() for name in names for file in installed[name].files}
    return len(names), sum(file.stat().st_size for file in files if file.exists()) / 1e6
