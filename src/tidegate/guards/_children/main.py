"""A child's program: `main.py MODULE MEMORY_BYTES *SYS_PATH`, with a socket as its input.

It is a script of its own, unlike a multiprocessing child, so the caller's `__main__` never runs.
"""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    module, memory_bytes, *callers_path = sys.argv[1:]
    sys.path += callers_path
    # Bare packages: their `__init__` would import the whole SDK, and make each start slow.
    folder = __file__.rsplit(os.sep, 3)[0]
    for name, path in (("tidegate", folder), ("tidegate.guards", f"{folder}{os.sep}guards")):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [path]

    from tidegate.guards._children.serving import serve

    serve(module, int(memory_bytes))
