import copy
import dataclasses
import pickle

import pytest
import torch
from layers import every_recipe
from support import assert_product

import nybble
import nybble.pytorch as te
from nybble import _core, recipe, schemes

pytestmark = pytest.mark.cpu_only


@every_recipe
def test_the_defaults_are_the_cpp_table(make_recipe):
    table = [schemes.from_native(scheme) for scheme in _core.recipe_schemes(make_recipe.base)]

    assert [scheme for pair in make_recipe().schemes().values() for scheme in pair] == table


@every_recipe
def test_recipes_are_values(make_recipe):
    used = make_recipe(interval=1, override_linear_precision=(False, False, False), params_dtype=None, device="cpu")
    used.schemes()

    assert used == make_recipe() == copy.deepcopy(used) == pickle.loads(pickle.dumps(used)) == dataclasses.replace(used)
    assert used != used.on("gfx942")
    assert used.on("gfx950").schemes() == used.on("sm_90").schemes() == used.schemes()


@every_recipe
def test_gfx942_has_no_ocp_fp8(make_recipe):
    for pair in make_recipe().on("gfx942").schemes().values():
        assert not {"e4m3", "e5m2"} & {name for scheme in pair for name in (scheme.format, scheme.scale_format)}


def test_fields_and_params_assigned_later_take_effect():
    chosen = recipe.Float8CurrentScaling()
    assert chosen.schemes()["gradient"][0] == nybble.scheme("fp8", format="e5m2")

    chosen.fp8_format = recipe.Format.E4M3
    chosen.use_power_2_scales = True
    chosen.fp8_quant_fwd_inp = recipe.QParams(amax_epsilon=0.5)

    assert chosen.schemes()["gradient"][0] == nybble.scheme("fp8", rule="pow2")
    assert chosen.schemes()["input"][1] == nybble.scheme("fp8", amax_floor=0.5)


def test_four_over_six_reaches_the_chosen_operands():
    table = recipe.NVFP4BlockScaling(nvfp4_4over6="all", nvfp4_4over6_e4m3_use_256="weights").schemes()

    assert [(s.four_over_six, s.scale_max) for s in table["input"]] == [("mae", 448), ("off", 0)]
    assert [(s.four_over_six, s.scale_max) for s in table["weight"]] == [("mae", 0)] * 2
    assert table["gradient"][0].four_over_six == "off"


def test_a_subclass_keeps_its_kind():
    class Mine(recipe.DelayedScaling):
        def __init__(self, length):
            super().__init__(amax_history_len=length)
            self.note = "of the framework's own"

    assert Mine(5).delayed()
    assert Mine(5).float8_per_tensor_scaling()
    assert not Mine(5).mxfp8()
    assert Mine(5).on("gfx942").plan().history_length == 5
    assert recipe.Format["HYBRID"].value.max_bwd == 57344


@pytest.mark.parametrize("format", ["e2m3", "int8"])
def test_a_subclass_trains_in_any_format(format):
    class Mine(recipe.MXFP8BlockScaling):
        def scheme_changes(self, role, params):
            return {"format": format}

    def rounded(x):
        return nybble.quantize(x.detach(), nybble.scheme("mxfp8", format=format)).dequantize()

    layer, x, grad = te.Linear(40, 24, bias=False), torch.randn(33, 40, requires_grad=True), torch.randn(33, 24)
    with te.autocast(recipe=Mine()):
        y = layer(x)
    y.backward(grad)

    assert_product(y, rounded(x), rounded(layer.weight))
    assert_product(x.grad, rounded(grad), rounded(layer.weight.T))
    assert_product(layer.weight.grad, rounded(grad.T), rounded(x.T))
