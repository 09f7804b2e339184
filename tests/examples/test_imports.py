"""Users copy the examples, so the examples may import only the packages' public names."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
PUBLIC_MODULES = {"gateway_client", "gateway_client.httpx2", "gateway_middleware"}
PROJECT_PACKAGES = {"gateway_client", "gateway_middleware", "benchmarks", "fuzz", "tests"}


def is_public(module, name):
    return module in PUBLIC_MODULES and name in import_module(module).__all__


def find_private_imports(source):
    """Return the project's imports in `source` that are not in the `__all__` of a public module.

    A plain `import package` is returned too, because it gives access to every submodule.
    """
    imports = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [
                f"{node.module}.{alias.name}"
                for alias in node.names
                if not is_public(node.module, alias.name)
            ]
    return [name for name in imports if name.partition(".")[0] in PROJECT_PACKAGES]


def test_examples_import_only_public_names():
    paths = list(EXAMPLES_DIRECTORY.rglob("*.py"))
    assert EXAMPLES_DIRECTORY / "fleet" / "app.py" in paths
    assert [(path.name, name) for path in paths for name in find_private_imports(path.read_text())] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from gateway_middleware import Principal\nimport httpx", []),
        ("from gateway_middleware import Principal, admission", ["gateway_middleware.admission"]),
        ("from gateway_middleware.config import Config", ["gateway_middleware.config.Config"]),
        ("def main():\n    import gateway_client._sse", ["gateway_client._sse"]),
        ("from tests.support import model", ["tests.support.model"]),
    ],
)
def test_private_imports_are_detected(source, expected):
    assert find_private_imports(source) == expected
