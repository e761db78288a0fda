"""Transformer Engine's import paths and small queries."""

import importlib
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from layers import assert_all_same, run
from support import assert_same

import nybble
import nybble.pytorch as te
from nybble import recipe
from nybble.pytorch import utils
from nybble.pytorch.quantization import FP8GlobalStateManager

PATHS = {
    "attention": "DotProductAttention MultiheadAttention RotaryPositionEmbedding InferenceParams",
    "attention.rope": "apply_rotary_pos_emb RotaryPositionEmbedding",
    "attention.inference": "InferenceParams",
    "attention.dot_product_attention": "DotProductAttention",
    "quantization": "autocast quantized_model_init get_default_fp8_recipe check_fp8_support FP8GlobalStateManager",
    "fp8": "fp8_autocast fp8_model_init check_mxfp8_support dist_group_type FP8GlobalStateManager",
    "distributed": "checkpoint CudaRNGStatesTracker prepare_te_modules_for_fsdp",
    "optimizers": "FusedAdam FusedSGD",
    "permutation": "moe_permute moe_unpermute",
    "cross_entropy": "parallel_cross_entropy",
    "cpu_offload": "get_cpu_offload_context mark_not_offload",
    "graph": "make_graphed_callables",
    "router": "fused_moe_aux_loss fused_topk_with_score_function fused_compute_score_for_moe_aux_loss",
    "ops": "Sequential",
    "ops.basic.l2normalization": "L2Normalization",
    "tensor": "QuantizedTensor",
    "quantized_tensor": "QuantizedTensor",
    "module": "Linear LayerNormMLP",
    "module.base": "TransformerEngineBaseModule initialize_ub destroy_ub",
    "module.rmsnorm": "RMSNorm",
    "utils": "init_method_normal scaled_init_method_normal get_device_compute_capability",
}


@pytest.mark.parametrize("path", PATHS)
def test_each_import_path_has_the_same_objects(path):
    module = importlib.import_module(f"nybble.pytorch.{path}")

    assert getattr(te, path.partition(".")[0]) is sys.modules[f"nybble.pytorch.{path.partition('.')[0]}"]
    for name in PATHS[path].split():
        assert getattr(te, name, getattr(module, name)) is getattr(module, name)


@pytest.mark.cpu_only
def test_a_framework_finds_nybble_and_its_pickles_load_without_it(tmp_path):
    script = Path(__file__).with_name("as_transformer_engine.py")
    subprocess.run([sys.executable, script, tmp_path / "model.pt"], check=True, timeout=300)

    model, x, y = torch.load(tmp_path / "model.pt", weights_only=False)

    assert "transformer_engine" not in sys.modules
    assert type(model[1]) is te.Linear
    assert_same(model(x), y)


def test_installing_over_a_real_transformer_engine_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", types.SimpleNamespace(__file__="real/__init__.py"))

    with pytest.raises(nybble.NybbleError, match="already imported from real/"):
        te.install_as_transformer_engine()


def test_the_manager_answers_for_the_innermost_context():
    def answers():
        manager = FP8GlobalStateManager
        return manager.is_fp8_enabled(), manager.is_fp8_calibration(), manager.with_fp8_parameters()

    chosen = recipe.NVFP4BlockScaling()
    assert FP8GlobalStateManager.get_fp8_recipe() == te.get_default_recipe()
    with te.autocast(recipe=chosen):
        assert answers() == (True, False, False)
        assert FP8GlobalStateManager.get_fp8_recipe() is chosen
        with te.autocast(enabled=False, calibrating=True), te.quantized_model_init():
            assert answers() == (False, True, True)
    assert answers() == (False, False, False)


def test_a_compiled_question_follows_the_context():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def ask(x):
        with te.autocast(enabled=False):
            inner = FP8GlobalStateManager.is_fp8_enabled()
        return x + 2 * inner + FP8GlobalStateManager.is_fp8_enabled()

    zero = torch.zeros(())
    assert [ask(zero), te.autocast()(ask)(zero), ask(zero)] == [0, 1, 0]


def test_layers_have_the_attributes_that_megatron_reads():
    layer = te.LayerNormLinear(8, 16)

    assert (layer.tp_size, layer.sequence_parallel, layer.save_original_input) == (1, False, False)
    experts = te.GroupedLinear(2, 8, 8)
    experts.init_fp8_metadata(num_gemms=2)
    assert (experts.fp8_meta["fp8_checkpoint"], experts.fp8, experts.fp8_calibration) == (False, False, False)


def test_initialisers_have_their_deviations():
    for method, deviation in ((utils.init_method_normal(0.5), 0.5), (utils.scaled_init_method_normal(0.4, 8), 0.1)):
        assert te.Linear(200, 200, init_method=method).weight.std().item() == pytest.approx(deviation, rel=0.02)


@pytest.mark.parametrize(("number", "expected"), [(91002, (9, 10, 2)), (8907, (8, 9, 7)), (None, (0, 0, 0))])
def test_cudnns_version_is_decoded(monkeypatch, number, expected):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: number)

    assert te.get_cudnn_version() == expected


def test_under_delayed_scaling_a_stored_weight_starts_as_a_plain_one_does():
    x, grad, results = *torch.randn(2, 16, 64), []
    for stores in (True, False):
        torch.manual_seed(0)
        with te.quantized_model_init(stores, recipe.DelayedScaling()):
            results.append(run(te.Linear(64, 64), x, grad, recipe.DelayedScaling()))

    assert_all_same(*results)


def test_those_first_values_still_start_the_master_copy():
    with te.quantized_model_init(recipe=recipe.DelayedScaling(), preserve_high_precision_init_val=True):
        weight = te.Linear(64, 64).weight

    master = te.optimizers.FusedAdam([weight], master_weights=True).get_unscaled_state(weight, "master_param")

    assert_same(master, weight.get_high_precision_init_val())
