"""The Hugging Face model, of which only one layer, or only what is around the layers, is in memory.

It has no code for any family. The model's own forward pass, with stubs in place of its layers,
shows what each layer is called with, such as its mask and its rotary table.
"""

from __future__ import annotations

import copy
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from ...engine.log import describe
from ..result import CannotJudge


class Precision(NamedTuple):
    exact: torch.dtype
    rounded: torch.dtype
    share: float  # of the rounded dtype's error that the run's precision has
    least_noise: float


PRECISIONS = {
    "bf16": Precision(torch.float32, torch.bfloat16, 1, 2**-9),
    "fp16": Precision(torch.float32, torch.float16, 1, 2**-12),
    "tf32": Precision(torch.float32, torch.bfloat16, 1 / 4, 2**-12),
    # Norms and rotary tables stay in fp32 in an fp64 model, and so show no error of their own.
    "fp32": Precision(torch.float64, torch.float32, 1, 1e-5),
}


class Call(NamedTuple):
    """What a layer gets besides its input."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, layer: Module, stream: Tensor) -> Tensor:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(stream.dtype) if tensor.is_floating_point() else tensor

        args, kwargs = tree_map_only(Tensor, cast, (self.args, self.kwargs))
        output = layer(stream, *args, **kwargs)
        first: Tensor = output[0] if isinstance(output, tuple) else output
        return first


class Pass(NamedTuple):
    """Through the model with its stubs."""

    embedded: Tensor
    calls: list[Call]
    normed: Tensor  # the final norm's output
    logits: Tensor
    feeds_other_layers: bool  # whether the embedding also goes to the layers by another way


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """transformers can raise anything, and so can a model's own code."""
    try:
        yield
    except (CannotJudge, MemoryError):
        raise
    except Exception as error:
        raise CannotJudge(f"{what}: {describe(error)}.") from error


def round_parameters(module: Module, dtype: torch.dtype) -> None:
    """Buffers stay, as in a model that is loaded in that dtype. The expert bias is one."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)


class Original:
    def __init__(self, name: str, trust_remote_code: bool, precision: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name, self.trusts, self.precision = name, trust_remote_code, PRECISIONS[precision]
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._stubs_return_tuples = False
        with explaining(f"transformers {transformers.__version__} cannot open {name}"):
            self.whole_config = self._read_config()
            self.config = self.whole_config.get_text_config()
            with torch.device("meta"):
                empty = transformers.AutoModelForCausalLM.from_config(
                    copy.deepcopy(self.whole_config), trust_remote_code=self.trusts
                )
            self.layers = self.config.num_hidden_layers
            self.vocabulary = empty.get_input_embeddings().weight.size(0)
        stacks = [
            path
            for path, module in empty.named_modules()
            if isinstance(module, torch.nn.ModuleList) and len(module) == self.layers
        ]
        if not stacks:
            raise CannotJudge(f"{name} has no list of {self.layers} layers, one after the other.")
        self.stack = stacks[0]

    def _read_config(self) -> Any:
        fields, _ = transformers.PretrainedConfig.get_config_dict(self.name)
        is_known = fields.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in fields and not (is_known or self.trusts):
            raise CannotJudge(
                f"{self.name} brings code of its own. Add --trust-remote-code to let that run."
            )
        config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=self.trusts)
        if isinstance(getattr(config, "quantization_config", None), dict):
            config.quantization_config["dequantize"] = True
        return config

    def _load(self, device_map: dict[str, str]) -> Any:
        # Only eager attention caps the logits, and only eager experts take fp64 on any device.
        options: dict[str, Any] = {"experts_implementation": "eager"}
        if getattr(self.config, "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"
        # accelerate would take the meta device for the one to compute on, and move all there.
        in_place = mock.patch("transformers.modeling_utils.accelerate_dispatch")
        with explaining(f"transformers cannot load the weights of {self.name}"), in_place:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                config=self.whole_config,
                dtype=self.precision.exact,
                device_map=device_map,
                trust_remote_code=self.trusts,
                use_safetensors=True,  # since a pickle can hold code
                output_loading_info=True,
                **options,
            )
        loaded = {name for name, tensor in model.state_dict().items() if not tensor.is_meta}
        if missing := sorted(loaded.intersection(report["missing_keys"])):
            raise CannotJudge(
                f"{self.name} has no weights for {missing[0]}, so it is no reference."
            )
        return model.eval().requires_grad_(False)

    def load_layer(self, index: int) -> Module:
        path = f"{self.stack}.{index}"
        layer: Module = self._load({"": "meta", path: self.device}).get_submodule(path)
        return layer

    def load_surroundings(self) -> Module:
        model: Module = self._load({"": self.device, self.stack: "meta"})
        return model

    def run_surroundings(
        self, model: Any, tokens: Tensor, positions: Tensor, last: Tensor, normed: Tensor | None
    ) -> Pass:
        """`last` takes the place of the last layer's output, and `normed` of the final norm's.

        Without `normed` the head gets no token, and so costs nothing.
        """
        inputs: list[Tensor] = []
        calls: list[Call] = []
        others: list[Tensor] = []
        heads_inputs: list[Tensor] = []

        def stub(is_last: bool, hidden_states: Tensor, *args: Any, **kwargs: Any) -> object:
            inputs.append(hidden_states)
            others.extend(each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
            calls.append(Call(*tree_map_only(Tensor, torch.detach, (args, kwargs))))
            output = last if is_last else hidden_states
            return (output, None, None) if self._stubs_return_tuples else output

        def swap(head: Module, args: tuple[Tensor, ...]) -> Tensor:
            heads_inputs.append(args[0])
            return args[0][:, :0] if normed is None else normed

        for index, layer in enumerate(model.get_submodule(self.stack)):
            layer.forward = partial(stub, index == self.layers - 1)
        tracing = model.get_input_embeddings().register_forward_hook(
            lambda module, args, output: output.requires_grad_()
        )
        with tracing, model.get_output_embeddings().register_forward_pre_hook(swap):
            try:
                logits = model(tokens[None], position_ids=positions[None], use_cache=False).logits
                is_understood = heads_inputs[0].shape == last.shape
            except IndexError:
                if self._stubs_return_tuples:
                    raise
                is_understood = False
        if not (is_understood or self._stubs_return_tuples):  # the model took `output[0]`
            self._stubs_return_tuples = True
            return self.run_surroundings(model, tokens, positions, last, normed)
        return Pass(
            inputs[0].detach(),
            calls,
            heads_inputs[0],
            logits,
            any(each.requires_grad for each in others),
        )
