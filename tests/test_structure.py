"""Rules for the source that ruff and import-linter cannot check."""

import ast
from collections import defaultdict
from pathlib import Path

import plait

SOURCE = Path(plait.__file__).parent
MODULES = {str(x.relative_to(SOURCE)): ast.parse(x.read_text()) for x in SOURCE.rglob("*.py")}


def test_no_module_imports_a_private_name():
    every = (node for module in MODULES.values() for node in ast.walk(module))
    own = (x for x in every if isinstance(x, ast.ImportFrom) and x.module.startswith("plait"))
    names = {x.name for node in own for x in node.names}
    assert {name for name in names if name.startswith("_")} == {"__version__"}


def test_importing_a_module_changes_no_other():
    def owner(node):
        return owner(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else node

    found = []
    for path, module in MODULES.items():
        imports = (x for x in module.body if isinstance(x, ast.ImportFrom))
        theirs = {x.name for node in imports if node.module.startswith("plait") for x in node.names}
        for node in module.body:
            changed = node.targets if isinstance(node, ast.Assign) else []
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                changed = [node.value.func]
            found += [path for x in changed if getattr(owner(x), "id", None) in theirs]
    assert found == ["__main__.py"]


def test_a_class_name_means_one_thing():
    """A layer has the name of its operator, and the two back ends name their twins alike."""
    places = defaultdict(list)
    for path, module in MODULES.items():
        for node in module.body:
            if isinstance(node, ast.ClassDef):
                folder = "/".join(path.split("/")[: 1 + path.startswith("backends")])
                places[node.name.lstrip("_")].append(folder)
    pairs = ["nn", "ops"], ["graph", "nn"], ["backends/cpu", "backends/gpu"]
    twice = {name for name, own in places.items() if len(own) > 1 and sorted(own) not in pairs}
    assert twice == {"Builder", "Split"}  # Each has a public class besides.
