"""A framework's view after `install_as_transformer_engine`. It changes the process, so it runs in its own."""

import copy
import importlib.metadata
import importlib.util
import sys

import accelerate
import torch

import nybble.pytorch

nybble.pytorch.install_as_transformer_engine()
nybble.pytorch.install_as_transformer_engine()

import transformer_engine as te  # noqa: E402
from transformer_engine.common.recipe import DelayedScaling  # noqa: E402
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb  # noqa: E402
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule  # noqa: E402

assert te.pytorch is nybble.pytorch
assert te.common.recipe.DelayedScaling is DelayedScaling is nybble.recipe.DelayedScaling
assert apply_rotary_pos_emb is nybble.pytorch.attention.apply_rotary_pos_emb
assert importlib.metadata.version("transformer-engine") == te.__version__ == "2.20.0"
assert importlib.util.find_spec("transformer_engine") is not None
try:
    importlib.import_module("transformer_engine.pytorch.cpp_extensions")
except ModuleNotFoundError as error:
    assert "is nybble" in str(error)  # noqa: PT017
else:
    sys.exit("an internal module was found")

model = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.Linear(32, 32))
accelerate.Accelerator()
with torch.no_grad():
    accelerate.utils.convert_model(model)
assert isinstance(model[1], TransformerEngineBaseModule)
assert all("transformer_engine.pytorch" in layer.__module__ for layer in model)
layers = torch.nn.Sequential(*model, te.pytorch.TransformerLayer(32, 64, 2), te.pytorch.ops.Linear(32, 32)).cpu()
assert copy.deepcopy(layers)[1].weight is not layers[1].weight

wrapped = accelerate.utils.apply_fp8_autowrap(copy.deepcopy(layers), None)
wrapped(torch.randn(4, 1, 32)).sum().backward()
assert (wrapped.state_dict()["1.delayed_scaling.scale"] != 1).all()

x = torch.randn(4, 1, 32)
torch.save((layers, x, layers.eval()(x)), sys.argv[1])
