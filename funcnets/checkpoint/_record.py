"""What a run has beside its trainer's state. A checkpoint holds it as one tensor of bytes."""

import io
import json
from typing import NamedTuple

import numpy as np

from .files import Checkpoint, Stored, Tensor, damaged

NAME = "record"


class Record(NamedTuple):
    history: dict[str, np.ndarray]
    first_step: int  # of the `fit` that it is of
    loader: str | None  # its state after the last step's batch

    def stored(self) -> Stored:
        about = json.dumps([list(self.history), self.first_step, self.loader]).encode()
        # NumPy's files do not know JAX's narrow floats.
        columns = (x if x.dtype.isbuiltin == 1 else np.float32(x) for x in self.history.values())
        with io.BytesIO() as file:
            for array in np.frombuffer(about, np.uint8), *columns:
                np.save(file, array, allow_pickle=False)
            return Stored([NAME], 0, Tensor(np.frombuffer(file.getvalue(), np.uint8)))


def record_in(checkpoint: Checkpoint, path: object) -> Record | None:
    if not checkpoint.course or NAME not in checkpoint.names:
        return None
    contents = checkpoint.contents([Stored([NAME], 0, Tensor(np.zeros(0, np.uint8)))])
    with damaged(path), io.BytesIO(contents.tensors[NAME].array.tobytes()) as file:
        names, first_step, loader = json.loads(np.load(file).tobytes())
        return Record({name: np.load(file) for name in names}, first_step, loader)
