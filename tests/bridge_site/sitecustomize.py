"""Lets Python import one of Megatron-Bridge's families without all the others.

Two of its `__init__.py` files import every family, with gigabytes of dependencies for images, audio
and diffusion. Here each name of those two is imported once it is asked for. All other code of
Bridge's runs as released.
"""

import ast
import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import wrapt

LAZY = ("megatron.bridge", "megatron.bridge.models")


def make_lazy(module):
    statements = ast.parse(Path(module.__file__).read_text()).body
    imports = [each for each in statements if isinstance(each, ast.ImportFrom)]
    sources = {alias.name: each.module for each in imports for alias in each.names}

    def find(name):
        if name not in sources:
            raise AttributeError(name)
        return getattr(importlib.import_module(sources[name]), name)

    module.__getattr__ = find


class Finder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in LAZY else None
        if spec:
            spec.loader.exec_module = make_lazy
        return spec


def keep_script(torch):
    """nvidia-modelopt, which Bridge imports, needs what torch 2.16 has removed."""
    vars(torch.jit).setdefault("script", lambda function: function)


sys.meta_path.insert(0, Finder())
wrapt.register_post_import_hook(keep_script, "torch")
