"""Imports go one way, as the architecture page says."""

import ast
import pathlib

import pytest

PACKAGE = pathlib.Path(__file__).parent.parent / "funcnets"
BELOW = {
    "tree": set(),
    "loops": {"tree"},
    "containers": {"loops", "tree"},
    "nn": {"containers", "loops", "tree"},
    "train": {"containers", "loops", "tree"},
    "flax": {"train", "nn", "containers", "loops", "tree"},
    "testing": {"train", "nn", "containers", "loops", "tree"},
}


@pytest.mark.parametrize(
    "init", sorted(PACKAGE.glob("*/__init__.py")), ids=lambda path: path.parent.name
)
def test_a_folder_imports_only_what_lies_below(init):
    nodes = [
        node for file in init.parent.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    outward = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 2]
    assert {node.module or node.names[0].name for node in outward} <= BELOW[init.parent.name]
