"""Imports point down the list of layers, and no two parts of the package import each other."""

import ast
import graphlib
import pathlib

PACKAGE = pathlib.Path(__file__).parents[1] / "jaxsgd"
LAYERS = [
    {"__init__", "__main__", "gallery", "benchmarking"},
    {"plot", "diagnostics", "problems"},
    {"api"},
    {"runtime"},
    {"results"},
    {"storage"},
    {"spaces"},
    {"engines"},
    {"probes"},
    {"training"},
    {"optimizers", "schedules", "theory"},
    {"core"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imported(path):
    """The parts of the package that a file imports, also inside its functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *parts in ((prefix + alias.name).split(".") for alias in node.names):
                if package == "jaxsgd":
                    yield parts[0] if parts and parts[0] in DEPTH else "__init__"


def imports():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        found.setdefault(part, set()).update(set(imported(path)) - {part})
    return found


def test_imports_point_down():
    found = imports()
    assert found.keys() == DEPTH.keys()
    assert not [(a, b) for a, others in found.items() for b in others if DEPTH[b] < DEPTH[a]]


def test_no_two_parts_import_each_other():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) == len(DEPTH)
