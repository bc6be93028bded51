"""The folders keep to the architecture page."""

import ast
import collections
import graphlib
import pathlib

import pytest

TESTS = pathlib.Path(__file__).parent
PACKAGE = TESTS.parent / "funcnets"
FILES = {file: ast.parse(file.read_text()) for file in sorted(PACKAGE.rglob("*.py"))}
FOLDERS = sorted({file.parent for file in FILES} - {PACKAGE})
# A folder may import from the rows before its own.
ROWS = ["tree", "tracing", "engine", "containers", "loops", "nn optim", "checkpoint"]
ROW = {
    name: i
    for i, row in enumerate([*ROWS, "train porting", "flax testing"])
    for name in row.split()
}
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda x: str(x.relative_to(PACKAGE)))


def nodes(folder, *kinds):
    trees = (tree for file, tree in FILES.items() if file.parent == folder)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kinds)]


def imported(folder, node):
    """The files that a relative import names."""
    start = [folder, *folder.parents][node.level - 1]
    modules = [node.module] if node.module else [alias.name for alias in node.names]
    paths = (start.joinpath(*module.split(".")) for module in modules)
    return [path / "__init__.py" if path.is_dir() else path.with_suffix(".py") for path in paths]


def top(path):
    return path.relative_to(PACKAGE).parts[0]


@each_folder
def test_imports_go_down_and_through_the_front_door(folder):
    for node in (node for node in nodes(folder, ast.ImportFrom) if node.level):
        for file in (file for file in imported(folder, node) if file.parent != folder):
            assert top(file) == top(folder) or ROW[top(file)] < ROW[top(folder)], file
            assert file.name == "__init__.py", file
            assert not any(alias.name.startswith("_") for alias in node.names), file


def test_no_files_import_each_other_in_a_circle():
    graph = collections.defaultdict(set)
    for file, tree in FILES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                graph[file].update(imported(file.parent, node))
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


@each_folder
def test_only_tracing_touches_the_internals_of_jax(folder):
    used = [ast.unparse(node) for node in nodes(folder, ast.Import, ast.ImportFrom, ast.Attribute)]
    touches = lambda *names: any(name in text for name in names for text in used)
    assert touches("jax.extend", "jax.interpreters") == (folder.name == "tracing")
    assert not touches("jax._src", "equinox._", "equinox.internal", "eqx.internal")


@each_folder
def test_no_folder_reads_the_private_members_of_another(folder):
    attributes = nodes(folder, ast.Attribute)
    is_self = lambda node: isinstance(node.value, ast.Name) and node.value.id == "self"
    own = {node.name for node in nodes(folder, ast.FunctionDef)}
    own |= {node.target.id for node in nodes(folder, ast.AnnAssign) if hasattr(node.target, "id")}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {"_replace", "_asdict", "_fields", "_make"}  # of any NamedTuple
    read = {node.attr for node in attributes if not is_self(node) and not node.attr.endswith("__")}
    assert {name for name in read if name.startswith("_")} - own == set()


@each_folder
def test_a_folder_is_small_and_says_its_job(folder):
    files = [file for file in FILES if file.parent == folder and file.name != "__init__.py"]
    assert len(files) <= 14 and ast.get_docstring(FILES[folder / "__init__.py"])
    assert [file.name for file in files if file.read_text().count("\n") > 360] == []
    assert [*(TESTS / top(folder)).glob("test_*.py")]


def test_no_two_classes_share_a_name():
    """The kit's names are public, and apart from the rest."""
    trees = (tree for file, tree in FILES.items() if top(file) != "testing")
    names = (x.name for tree in trees for x in tree.body if isinstance(x, ast.ClassDef))
    counts = collections.Counter(name for name in names if not name.startswith("_"))
    assert [name for name, n in counts.items() if n > 1] == []
