"""What the formats of a checkpoint share: paths, errors, and what an open one offers."""

import contextlib
import json
import os
import pathlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._tensors import VERSION, Contents, Stored

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # `pathlib` leaves one slash of the two


class Course(NamedTuple):
    """What happened in a run that its state does not show. A checkpoint has it."""

    failed_batches: int = 0  # that the run went on after
    tuned: bool = False  # by `with_opt_state`
    kept: Sequence[int] = ()  # the steps that `keep_last` has copies of


class Checkpoint(NamedTuple):
    """An open one, of which no array has been read."""

    names: Collection[str]
    course: Course | None  # None unless it is a trainer's
    version: int | None  # None if another program wrote it
    stamp: str  # tells it from others that have been at its path
    contents: Callable[[list[Stored]], Contents]  # given the leaves that are wanted


def local_path(path: object, call: str) -> pathlib.Path:
    """Links stay as they are: in Hugging Face's cache, only their names tell what a file is."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"`{call}` takes a path, but got a {type(path).__name__}.")
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"`{call}` takes a local path, but {os.fspath(path)} is a URL. Mount the bucket as a "
            "folder, or copy the checkpoint to or from it."
        )
    return pathlib.Path(path).expanduser().absolute()


def header_of(course: Course | None) -> dict[str, str]:
    own = {"course": json.dumps(course._asdict())} if course else {}
    return {"funcnets": str(VERSION), "content": "trainer" if course else "tree", **own}


def course_in(header: Mapping[str, str]) -> Course | None:
    is_trainer = "funcnets" in header and header["content"] == "trainer"
    course = Course(**json.loads(header.get("course", "{}"))) if is_trainer else None
    return course and course._replace(kept=tuple(map(int, course.kept)))


def check_version(path: object, version: Any) -> int:
    if str(version) not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has checkpoint format {version!r:.40}, but this funcnets reads formats up to "
            f"{VERSION}. Upgrade funcnets."
        )
    return int(version)


def start_of(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def of_another_kind(path: pathlib.Path, expected: str) -> ValueError:
    start = start_of(path)
    if start.startswith(b"version https://git-lfs"):
        return ValueError(f"{path} is only a Git LFS pointer. Get the file with `git lfs pull`.")
    if re.match(rb"PK\x03\x04|\x80[\x02-\x05]", start):
        return ValueError(
            f"{path} is a zip or pickle file, as `torch.save` and `numpy.savez` write, and not "
            f"{expected}. Save its tensors with safetensors."
        )
    return ValueError(f"{path} is not {expected}. It starts with {start[:16]!r}.")


@contextlib.contextmanager
def damaged(path: object) -> Iterator[None]:
    """Around the reading of a file that is known to be of the right kind."""
    try:
        yield
    except OSError, MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is cut short or damaged: {error!s:.300}. Copy it again, or go back to an "
            "earlier one."
        ) from error


def make_folder(path: pathlib.Path) -> None:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync(folder.parent)


def sync(path: pathlib.Path) -> None:
    """Puts a file's bytes, or a folder's list of names, on the disk."""
    if os.name == "posix" or path.is_file():  # Windows opens no folder
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
