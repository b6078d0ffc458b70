"""Lets real NeMo load on a machine with no GPU, no apex and none of its speech and text packages.

Python imports this file at start-up when its folder is on the path.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Imported by NeMo's NLP collection, and never called by a GPT model on ready-made tokens.
INERT = [
    "amp_C",
    "apex",
    "braceexpand",
    "faiss",
    "flask",
    "flask_restful",
    "h5py",
    "ijson",
    "ipadic",
    "jieba",
    "matplotlib",
    "MeCab",
    "megatron.core.transformer.custom_layers.transformer_engine",
    "nemo.collections.asr",
    "nemo.collections.tts",
    "nemo_text_processing",
    "onnx",
    "opencc",
    "pandas",
    "pangu",
    "rouge_score",
    "sacrebleu",
    "sacremoses",
    "sentence_transformers",
    "webdataset",
    "youtokentome",
]


class InertType(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return inert(name)


def inert(name):
    """A class that can be subclassed, instantiated, or used as a decorator."""
    methods = {"__init__": lambda self, *a, **k: None, "__call__": lambda self, *a, **k: self}
    return InertType(name, (), methods)


class InertModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if self.__name__.partition(".")[0] == "apex":
            provided = importlib.import_module("apex_on_cpu")
            for source in (provided, provided.tensor_parallel):
                if hasattr(source, name):
                    return getattr(source, name)
        return inert(name)


class Finder:
    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in INERT):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        if spec.name == "apex.transformer.parallel_state":
            return importlib.import_module("megatron.core.parallel_state")
        return InertModule(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
