"""The file formats. They know tensors and names, and no pytree."""

from ._files import Checkpoint, Course, damaged, local_path, make_folder, of_another_kind, start_of
from ._orbax import import_orbax, orbax_saves, read_orbax, remove_orbax, write_orbax
from ._safetensors import frozen_name, holds_tensors, read_safetensors, write_safetensors
from ._tensors import PLAIN_TYPES, Contents, Stored, Tensor, by_name, contents_for
