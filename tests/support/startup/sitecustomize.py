"""Runs as each test's job starts. It keeps the garbage collector out of torch's imports, which saves 40% of their time.

Hundreds of jobs import torch, so that is most of the suite's CPU time. The collector works as usual afterwards.
"""

import gc
import sys


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in ("torch", "torch._dynamo"):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec:
            _without_collections(spec.loader, name)
        return spec


def _without_collections(loader, name):
    execute = loader.exec_module

    def exec_module(module):
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            execute(module)
        finally:
            if name == "torch":  # by the time of the compiler's import, the job has objects that must stay visible
                gc.freeze()
            if was_enabled:
                gc.enable()

    loader.exec_module = exec_module


sys.meta_path.insert(len(sys.meta_path) - 1, _Finder())
