"""What MkDocs needs to build pages that are written to be read in the repository too."""

import pathlib
import re

import griffe
from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parent.parent


class FenceExamples(griffe.Extension):
    """Markdown would read a docstring's `>>>` as three nested quotations."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            example = r"(?m)^>>>.*(\n.+)*"
            obj.docstring.value = re.sub(example, r"```pycon\n\g<0>\n```", obj.docstring.value)


def on_files(files, config):
    """The README is the first page, and the files that pages link to come along."""
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for path in *ROOT.glob("examples/*.py"), ROOT / "tests/pretrained/make_reference.py":
        files.append(File.generated(config, str(path.relative_to(ROOT)), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](docs/", "](").replace("](../", "](")
