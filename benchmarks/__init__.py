import os

# Fresh processes share a GPU with the one that starts them.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Else page faults decide. Every group runs in a fresh process, whose glibc reads these.
os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_="16000000000", MALLOC_ARENA_MAX="1")
