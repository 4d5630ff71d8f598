"""The source files that a wheel ships."""

import ast
from importlib.util import resolve_name
from pathlib import PurePosixPath

import pytest
from support import ROOT

from s2s_cli.exporting import wheel

PACKAGE_ROOT = ROOT / "s2s_cli"


def get_module_name(path):
    return ".".join(["s2s_cli", *PurePosixPath(path).with_suffix("").parts]).removesuffix(".__init__")


def iterate_imports(node, package):
    """Yield the absolute names that `node` imports at run time, including imports inside functions."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            return
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from iterate_imports(child, package)


@pytest.fixture(scope="module")
def imports_by_module():
    """The imports of each shipped module, without those of the API functions that a wheel does not offer."""
    imports = {}
    for path, content in wheel._read_runtime_files().items():
        if path.endswith(".py"):
            tree, package = ast.parse(content), ".".join(["s2s_cli", *PurePosixPath(path).parent.parts])
            if path == "api.py":
                tree.body = [
                    node
                    for node in tree.body
                    if getattr(node, "name", "") not in {"preprocess", "train", "score", "compare", "export"}
                ]
            imports[get_module_name(path)] = set(iterate_imports(tree, package))
    return imports


def test_runtime_patterns_all_match_files():
    for directory, patterns in wheel._RUNTIME_PATTERNS.items():
        assert [pattern for pattern in patterns.split() if not any((PACKAGE_ROOT / directory).glob(pattern))] == []


def test_runtime_modules_are_closed_under_imports(imports_by_module):
    all_modules = {get_module_name(path.relative_to(PACKAGE_ROOT).as_posix()) for path in PACKAGE_ROOT.rglob("*.py")}
    required = set().union(*imports_by_module.values()) & all_modules
    required |= {"s2s_cli.api", "s2s_cli.cli.main", "s2s_cli.cli.generate", "s2s_cli.cli.serve"}  # imported by name
    required |= {module.rpartition(".")[0] for module in imports_by_module if "." in module}
    # Only a checkpoint with weights loads the torch backend, and an export has none.
    assert required - imports_by_module.keys() == {"s2s_cli.generation.torch_backend"}


def test_runtime_modules_do_not_import_torch(imports_by_module):
    for module, imports in imports_by_module.items():
        assert not [name for name in imports if name.partition(".")[0] == "torch"], module
