"""The state of a data loader that has one, as text: Grain's, or torchdata's.

Nothing is pickled. A state that holds anything but plain values and arrays gives None, and the run
is then resumed by skipping batches.
"""

import base64
import json
import sys
from typing import Any

import numpy as np

from ...tree import is_tensor


def state_of(loader: Any, iterator: Any) -> str | None:
    # The state of a shuffled Hugging Face stream leaves its buffer out, and so drops examples.
    if any(
        type(x).__module__.startswith("datasets.")
        for x in (loader, getattr(loader, "dataset", None))
    ):
        return None
    if hasattr(iterator, "get_state") and hasattr(iterator, "set_state"):
        state = iterator.get_state()
    elif hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        state = loader.state_dict()
    else:
        return None
    try:
        return json.dumps([type(loader).__name__, _encoded(state)])
    except TypeError:
        return None


def iterator_at(loader: Any, text: str) -> Any:
    """None if the state is of another kind of loader."""
    kind, state = json.loads(text)
    if kind != type(loader).__name__:
        return None
    if hasattr(loader, "load_state_dict"):
        loader.load_state_dict(_decoded(state))
        return iter(loader)
    (iterator := iter(loader)).set_state(_decoded(state))  # pyright: ignore
    return iterator


def _encoded(x: Any) -> Any:
    """A plain value, or a list that starts with the name of a type."""
    if x is None or type(x) in (bool, int, float, str):
        return x
    if type(x) in (list, tuple, dict):
        return [type(x).__name__, *map(_encoded, x.items() if type(x) is dict else x)]
    if type(x) is bytes:
        return ["bytes", base64.b64encode(x).decode()]
    library = type(x).__module__.partition(".")[0]
    if is_tensor(x) and library in ("numpy", "torch") and np.asarray(x).dtype.kind in "biuf":
        array = np.asarray(x)
        return [library, array.dtype.str, _encoded(array.shape), _encoded(array.tobytes())]
    raise TypeError(type(x))


def _decoded(x: Any) -> Any:
    if not isinstance(x, list):
        return x
    kind, *parts = x
    if kind == "bytes":
        return base64.b64decode(*parts)
    if kind in ("list", "tuple", "dict"):
        return {"list": list, "tuple": tuple, "dict": dict}[kind](map(_decoded, parts))
    dtype, shape, data = map(_decoded, parts)
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return sys.modules["torch"].from_numpy(array) if kind == "torch" else array[()]
