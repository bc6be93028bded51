"""The Python blocks of each page run, in order, as one program."""

import ast
import inspect
import pathlib
import re
import runpy

import jax
import pytest

import funcnets as fn

ROOT = pathlib.Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_page(page, tmp_path):
    script = tmp_path / f"{page.stem}.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    with jax.numpy_rank_promotion("allow"):
        runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "code", BLOCK.sub("", page.read_text()))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_faq_quotes_errors_as_they_are_worded():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("funcnets/**/*.py"))
    texts = [
        str(node.value)
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant)
    ]
    rows = (ROOT / "docs/faq.md").read_text().partition("## By our error")[2]
    quoted = set(re.findall(r"^\| (.*?) \|", rows, re.MULTILINE)) - {"the error says"}
    assert quoted and [words for words in quoted if not any(words in text for text in texts)] == []


@pytest.mark.parametrize(
    "module",
    [fn, fn.nn, fn.flax, fn.testing, fn.testing.strategies, fn.testing.unrolled],
    ids=lambda module: module.__name__,
)
def test_every_public_name_has_an_example_and_every_method_a_docstring(module):
    public = [x for name in module.__all__ if callable(x := getattr(module, name))]
    assert [x for x in public if ">>>" not in (x.__doc__ or "")] == []
    for cls in filter(inspect.isclass, public):
        body = ast.parse(inspect.getsource(cls)).body[0].body
        methods = [
            x
            for x in body
            if isinstance(x, ast.FunctionDef) and not x.name.startswith(("_", "tree_"))
        ]
        assert [method.name for method in methods if not ast.get_docstring(method)] == [], cls


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs/architecture.md").read_text())
    exists = lambda name: (ROOT / name).exists() or (ROOT / "funcnets" / name).exists()
    assert {name for name in names if not exists(name)} <= {"site/"} and len(names) > 20
