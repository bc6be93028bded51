"""What MkDocs needs to build pages that are written to be read in the repository too."""

import pathlib
import re

import griffe
from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parent.parent


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Markdown would read a docstring's `>>>` as three nested quotations."""
        if obj.docstring:
            example = r"(?m)^>>>.*(\n.+)*"
            obj.docstring.value = re.sub(example, r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_function_instance(self, *, func, **_):
        """What has no docstring is left out, but a layer's call is worth its signature."""
        if func.name == "__call__" and not func.docstring:
            func.docstring = griffe.Docstring("Applies the layer.", parent=func)


def on_files(files, config):
    """The README is the first page, and the files that pages link to come along."""
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for path in *ROOT.glob("examples/*.py"), ROOT / "tests/pretrained/make_reference.py":
        files.append(File.generated(config, str(path.relative_to(ROOT)), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](docs/", "](").replace("](../", "](")
