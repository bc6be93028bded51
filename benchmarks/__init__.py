import os

# Fresh processes share a GPU with the one that starts them.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
