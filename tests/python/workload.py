"""A call of every kind of operation, for tests of where and when it is made."""

import copy
import hashlib

import torch
from layers import run, without_noise
from support import VARIANTS

import nybble
import nybble.pytorch as te
from nybble import fitting, fused, recipe
from nybble.ops import quantize_calibrated


def digest(result):
    if isinstance(result, nybble.QuantizedTensor):
        return digest((result.data, result.scales, result.stored_global, result.global_scale, result.dequantize()))
    if isinstance(result, torch.Tensor):
        return hashlib.sha256(result.detach().flatten().contiguous().view(torch.uint8).numpy()).hexdigest()
    return tuple(digest(part) for part in result if part is not None)


class Workload:
    """`x` has values of about `size`. PyTorch makes all inputs beforehand, so that only nybble computes later."""

    def __init__(self, size):
        self.x, self.w = torch.randn(200, 256) * size, torch.randn(256, 256)
        self.narrow, self.scale = self.x.bfloat16(), self.x.abs().max().reshape(1)
        self.factors, self.importance = torch.randn(256, 256) / 64, torch.rand(256)
        self.logits, self.classes = self.w[None] * 30, torch.randint(256, (1, 256))
        self.layer = te.LayerNormMLP(256, 64, activation="swiglu", device="cpu")
        self.experts = te.GroupedLinear(10, 256, 256, bias=False, device="cpu")

    def results(self):
        return {
            name: digest(result) for calls in (self._casts(), self._fused(), self._training()) for name, result in calls
        }

    def _casts(self):
        x = self.x
        for name, scheme in VARIANTS.items():
            yield name, (pair := nybble.quantize_both(x, scheme))
            yield f"{name} of bfloat16", nybble.quantize(self.narrow, scheme)
            yield f"{name} product", nybble.linear(self.w[:20], pair[0])
            yield f"{name} for one token", nybble.linear(self.w[:1], pair[0])
        for format in nybble.FORMATS:
            yield format, (codes := nybble.encode(x, format), nybble.decode(codes, format))
        delayed = nybble.DelayedScale(torch.ones(1), torch.zeros(2))
        yield "delayed", (nybble.quantize(x, "fp8", delayed=delayed), delayed.history)
        delayed.update("e4m3")
        yield "updated", delayed.multiplier
        yield "amax", nybble.amax(x)
        for scheme in ("fp8", "nvfp4"):
            yield f"calibrated {scheme}", quantize_calibrated(x, scheme, self.scale, "multiplier")
        for scheme in ("nvfp4", "mxfp4", "fp8_row"):
            yield f"fit {scheme}", (q := fitting.fit(x, scheme, importance=self.importance if "4" in scheme else None))
            yield f"recode {scheme}", fitting.recode(x, q, factors=self.factors)

    def _fused(self):
        x, request = self.x, fused.Request("mxfp8", "nvfp4", plain=True, row_sum="float32")
        for precision in ("fp32", "tf32", "bf16x3"):
            yield precision, nybble.matmul(x, self.w, precision=precision, c=x, beta=0.5, bias=x[0], activation="gelu")
        yield "quantized output", nybble.matmul(x, self.w, out_scheme="nvfp4")
        for kind in ("layer", "rms"):
            yield kind, (normed := fused.norm(x, self.w[0], None, request, kind=kind))
            yield f"{kind} backward", fused.norm_backward(x, x, normed[1], self.w[0], kind=kind)
        yield "activation", fused.activation(x, "silu", request)
        yield "activation backward", fused.activation_backward(x, x, "gelu", request)
        yield "loss", te.parallel_cross_entropy(self.logits.clone(), self.classes)

    def _training(self):
        for name, make_recipe in recipe.RECIPES.items():
            chosen = without_noise(make_recipe)
            yield f"{name} layer", run(copy.deepcopy(self.layer), self.w[:200], self.x, chosen)
            yield f"{name} experts", run(copy.deepcopy(self.experts), self.x, self.w[:200], chosen, m_splits=[20] * 10)
        parameter = self.x.clone()
        parameter.grad = self.x
        te.optimizers.FusedAdam([parameter], weight_decay=0.1, eps=1e-3).step()
        yield "adam", parameter
