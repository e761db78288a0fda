"""`te.QuantizedTensor` on its own. test_quantized_weight.py has it in layers."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from gpus import one_gpu
from layers import every_recipe
from support import assert_same

import nybble
import nybble.pytorch as te
from nybble import _core, recipe
from nybble.errors import ArgumentError, NybbleError, ShapeError
from nybble.pytorch.stored import model_init as quantized_weight
from nybble.pytorch.stored import state_dict as _weight_state

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.02, weight_decay=0.01),
    "sgd_fused": lambda p: torch.optim.SGD(p, lr=0.02, momentum=0.9, fused=True),
    "adamw": lambda p: torch.optim.AdamW(p, lr=1e-4, foreach=False),
    "adamw_foreach": lambda p: torch.optim.AdamW(p, lr=1e-4, foreach=True),
    "adamw_fused": lambda p: torch.optim.AdamW(p, lr=1e-4, fused=True),
}


def rounded(values, scheme):
    return nybble.quantize(values, scheme).dequantize(values.dtype)


def parameter(scheme="mxfp4", dtype=torch.float32):
    return torch.nn.Parameter(te.QuantizedTensor.from_values(torch.randn(24, 40, dtype=dtype), scheme))


class Holder(torch.nn.Module):
    def __init__(self, scheme="nvfp4", dtype=torch.float32):
        super().__init__()
        self.weight = parameter(scheme, dtype)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        _weight_state.save_quantized(self, destination, prefix)

    def _load_from_state_dict(self, state_dict, prefix, *args):
        _weight_state.load_quantized(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("scheme", nybble.SCHEMES)
@pytest.mark.parametrize("shape", [(40, 130), (3, 17, 33), (0, 16)])
def test_it_holds_only_the_codes_of_any_scheme(scheme, shape):
    values = torch.randn(shape, dtype=torch.bfloat16)

    q = te.QuantizedTensor.from_values(values, scheme)

    assert (q.shape, q.dtype, q.master) == (values.shape, values.dtype, None)
    assert q.codes.nbytes <= nybble.quantize(values, scheme).nbytes + 30
    assert_same(q.dequantize(), rounded(values, scheme))
    assert_same(q + 0, rounded(values, scheme) + 0)


def test_overwrites_requantize_through_every_alias_and_keep_no_master():
    weight, values = parameter(), torch.randn(24, 40)
    for write in (weight.data.copy_, weight.detach().copy_, weight.quantize_, lambda t: setattr(weight, "data", t)):
        write(values.normal_())
        assert_same(weight.dequantize().detach(), rounded(values, "mxfp4"))

    weight.data[4:8] = values[4:8] = torch.randn(4, 40)

    assert_same(weight.dequantize().detach(), rounded(values, "mxfp4"))
    assert_same(weight.T[3].dequantize().detach(), rounded(values, "mxfp4")[:, 3])
    assert weight.master is None


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizer_moves_it_exactly_as_it_moves_a_plain_parameter(make, dtype):
    weight = parameter(dtype=dtype)
    plain = torch.nn.Parameter(weight.dequantize().detach())
    x = torch.randn(8, 40, dtype=dtype)

    for p in (weight, plain):
        optimizer = make([p])
        for _ in range(4):
            optimizer.zero_grad()
            F.linear(x, p).square().mean().backward()
            optimizer.step()

    assert type(weight.grad) is torch.Tensor
    assert_same(weight.master, plain.detach())
    assert_same(weight.dequantize().detach(), rounded(plain.detach(), "mxfp4"))


@pytest.mark.parametrize(
    "step",
    [
        lambda p, d: p.data.sub_(d),
        lambda p, d: p.copy_(p - d),
        lambda p, d: p.data.copy_(p.data - d),
        lambda p, d: p.detach().view(-1).copy_((p - d).view(-1)),
        lambda p, d: setattr(p, "data", p.data - d),
        lambda p, d: p.copy_(p.clone().sub_(d)),
        lambda p, d: torch.sub(p, d, out=p.data),
    ],
)
def test_small_handwritten_updates_add_up(step):
    weight = parameter()
    start, weight.grad = weight.dequantize().detach(), torch.full(weight.shape, 1e-3)

    with torch.no_grad():
        for _ in range(20):
            step(weight, weight.grad)

    torch.testing.assert_close(weight.detach() + 0, start - 0.02)


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("scheme", ["fp8", "mxfp4", "nvfp4"])
def test_a_state_dict_restores_every_bit(through, trained, scheme):
    source, target = Holder(scheme, torch.bfloat16), Holder(scheme, torch.bfloat16)
    source.weight.quantize_(torch.randn(24, 40))  # so that its amax is no bfloat16
    (source if trained else target).weight.data.add_(0.01)

    target.load_state_dict(through(source.state_dict()))

    assert_same(target.weight.codes, source.weight.codes)
    assert (target.weight.master is not None) == trained
    assert_same(target.weight.detach() + 0, source.weight.detach() + 0)


def test_plain_values_load_and_win_over_stale_codes():
    holder, values = Holder(), torch.randn(24, 40)

    for assign in (False, True):
        holder.load_state_dict(holder.state_dict() | {"weight": values.normal_()}, assign=assign)
        assert_same(holder.weight.dequantize().detach(), rounded(values, "nvfp4"))
        assert holder.weight.master is None

    holder.state_dict()["weight"].data[:] = 0
    assert not holder.weight.dequantize().any()


def test_copies_are_quantized_parameters_of_their_own():
    holder = Holder()
    expected = holder.weight.dequantize().detach()
    copies = [copy.deepcopy(holder).weight, copy.deepcopy(holder).bfloat16().weight, through_torch(holder.weight)]
    copies.append(copy.deepcopy(holder.state_dict())["weight"])

    holder.weight.data.zero_()

    for weight in copies:
        assert_same(weight.dequantize(dtype=torch.float32).detach(), expected)
    assert all(isinstance(weight, torch.nn.Parameter) and weight.requires_grad for weight in copies[:3])
    assert copies[1].dtype == torch.bfloat16
    assert holder.to("meta").weight.codes.is_meta
    assert holder.to_empty(device=expected.device).weight.scheme == nybble.scheme("nvfp4")


@pytest.mark.cpu_only
def test_what_goes_around_the_dispatcher_finds_the_codes_or_the_values():
    weight = Holder().share_memory().weight

    assert weight.is_shared()
    assert weight.untyped_storage().nbytes() == weight.codes.nbytes
    assert weight.detach().numpy().tolist() == weight.tolist() == weight.dequantize().tolist()


def test_it_works_in_inference_mode_and_trains_afterwards():
    weight, x = parameter(), torch.randn(8, 40)

    with torch.inference_mode():
        assert_same(F.linear(x, weight), F.linear(x, weight.dequantize()))
        weight.data.mul_(2)
    weight.data.mul_(2)

    assert_same(weight.dequantize().detach(), weight.master)


@pytest.mark.cpu_only
def test_a_compiled_function_reads_it_and_hands_out_its_parts():
    def run(x, weight):
        stand_in, codes, key = quantized_weight.parts_of(weight)
        return F.linear(x, weight), torch.where(x.isnan().any(), stand_in, 0), codes + len(key)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    weight, x = parameter(), torch.randn(8, 40)
    for _ in range(2):
        results = [function(x, weight) for function in (compiled, run)]
        gradients = [torch.autograd.grad(y.sum() + z.sum(), weight) for y, z, _ in results]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        torch.testing.assert_close(*gradients, rtol=0, atol=0)
        weight.data.add_(0.3)


@one_gpu
@every_recipe
@pytest.mark.parametrize("columnwise", [False, True])
def test_a_gpu_packs_the_stored_codes_as_its_quantizer_would(gpu, make_recipe, columnwise):
    plan = make_recipe().plan()
    scheme = plan.schemes["weight"][0]
    values = torch.randn(40, 136)
    source = rounded(values, scheme) if columnwise and scheme.block in ("row", (1, 32)) else values
    reference = recipe.Float8CurrentScaling().plan() if plan.history_length else plan

    def both_ways(values, source):
        q = te.QuantizedTensor.from_values(values, scheme)
        packed = quantized_weight.gemm_buffer(plan, q.codes, q.scheme_key, q.shape, columnwise)
        return packed, _core.quantize_weight(reference.native, source, 0, None, None)[columnwise]

    assert_same(*gpu.run(both_ways, values, source))


def test_bad_arguments_are_refused_by_name():
    weight = parameter()
    with pytest.raises(ShapeError, match=r"tensor has shape \[40\]"):
        weight.quantize_(torch.zeros(40))
    with pytest.raises(ArgumentError, match="rounding"):
        te.QuantizedTensor.from_values(torch.zeros(4, 4), nybble.scheme("fp8", rounding="stochastic"))
    with pytest.raises(TypeError, match="float64"):
        te.QuantizedTensor.from_values(torch.zeros(4, 4, dtype=torch.float64), "fp8")
    with pytest.raises(NybbleError, match="shape"):
        weight.data.t_()
    with pytest.raises(TypeError, match="recipe"), te.quantized_model_init(recipe="fp8"):
        pass


def test_rounded_uniform_values_are_not_turned_into_normal_ones():
    weight = te.QuantizedTensor.from_values(torch.zeros(64, 64), "mxfp8")
    with pytest.raises(nybble.NybbleError, match="init_method"):
        weight.uniform_(-1, 1).erfinv_()  # values that round to 1 would become infinite

    weight.keep_master()
    assert weight.uniform_(-1, 1).erfinv_().dequantize().std() == pytest.approx(0.5**0.5, rel=0.05)
