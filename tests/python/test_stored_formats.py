"""Files that earlier versions wrote still open. tests/samples/make_own.py made them."""

import json
from pathlib import Path

import pytest
import safetensors
import torch
from checkpoints import E2M1, tiny_model
from safetensors.torch import load_file
from support import assert_same, assert_same_quantized

import nybble
import nybble.pytorch as te
from nybble import recipe

pytestmark = pytest.mark.cpu_only

SAMPLES = Path(__file__).parents[1] / "samples"


def stored_layer():
    with te.quantized_model_init(recipe=recipe.NVFP4BlockScaling()):
        return te.Linear(32, 16, params_dtype=torch.bfloat16, device="cpu")


def fused_adam(layer):
    return te.optimizers.FusedAdam(layer.parameters(), master_weights=True)


def packed_layer(scheme="nvfp4"):
    return te.quantize_weights(torch.nn.Linear(32, 16), scheme, activations=True, calibration=torch.ones(1, 32))


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_stored_weights(suffix):
    sample, layer = torch.load(SAMPLES / "stored_v1.pt"), stored_layer()

    layer.load_state_dict(sample["layer"] if suffix == "pt" else load_file(SAMPLES / "stored_v1.safetensors"))

    assert_same(layer.weight.dequantize(), sample["values"])
    assert_same(layer.weight.codes, sample["layer"]["weight.codes"])
    # The buffer is codes, block scales and the amax, as docs/limits.md says.
    packed, scales, amax = layer.weight.codes.split([256, 16, 4])
    codes = torch.stack([packed % 16, packed // 16], -1).view(16, 32).long()
    values = (
        E2M1[codes % 8] * (1 - 2 * (codes // 8)) * scales[:2].view(torch.float8_e4m3fn).float().repeat_interleave(16)
    )
    torch.testing.assert_close((values * amax.view(torch.float32) / 2688).bfloat16(), sample["values"])


def test_fused_adam_goes_on_as_pytorchs_would():
    saved, layer = torch.load(SAMPLES / "fused_adam_v1.pt"), stored_layer()
    state = saved["state"][0]
    plain = state["master_param"].clone()
    theirs = torch.optim.AdamW([plain], lr=0.01, weight_decay=0.1)
    theirs.state[plain] = {"step": torch.tensor(2.0)} | {key: state[key].clone() for key in ("exp_avg", "exp_avg_sq")}
    ours = fused_adam(layer)

    ours.load_state_dict(saved)
    layer.weight.grad = torch.randn(16, 32, dtype=torch.bfloat16)
    plain.grad = layer.weight.grad.float()
    ours.step()
    theirs.step()

    torch.testing.assert_close(ours.state[layer.weight]["master_param"], plain, rtol=1e-5, atol=1e-7)


def test_a_packed_layer():
    sample, layer = torch.load(SAMPLES / "packed_v1.pt"), packed_layer()

    layer.load_state_dict(sample["layer"])

    torch.testing.assert_close(layer(sample["x"]), sample["y"])


def test_a_gemm_log():
    problem = {"m": 4, "n": 16, "k": 32, "b_transposed": True, "threads": 1}

    assert nybble.tuning.read_log(SAMPLES / "gemm_log_v1.jsonl") == [(problem, 2), (problem | {"b_scheme": "mxfp4"}, 1)]


def test_an_export_names_its_version_and_has_the_config_of_the_sample(tmp_path):
    te.quantize_weights(tiny_model("llama"), {"*": "nvfp4", "*.self_attn": "fp8_row"}).save_pretrained(tmp_path)

    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "nybble": nybble.__version__}
    folders = tmp_path, SAMPLES / "checkpoints/nybble-0.1.0-llama-mixed"
    new, old = (json.loads((folder / "config.json").read_text())["quantization_config"] for folder in folders)
    assert new == old


def test_a_quantized_tensor_loads_without_running_code(tmp_path):
    q = nybble.quantize(torch.randn(4, 32), "nvfp4")
    torch.save(q, tmp_path / "q.pt")

    with torch.serialization.safe_globals([nybble.QuantizedTensor, nybble.Scheme]):
        assert_same_quantized(torch.load(tmp_path / "q.pt", weights_only=True), q)


def test_a_later_version_is_refused():
    layer = stored_layer()
    state = layer.state_dict()
    state._metadata[""]["version"] = 2

    with pytest.raises(RuntimeError, match="saved in version 2"):
        layer.load_state_dict(state)
    with pytest.raises(nybble.ArgumentError, match="version 2"):
        fused_adam(layer).load_state_dict(fused_adam(layer).state_dict() | {"version": 2})


def test_buffers_that_mean_something_else_are_refused(tmp_path):
    model = te.quantize_weights(tiny_model("llama"), "nvfp4")
    model.save_pretrained(tmp_path)

    with pytest.raises(RuntimeError, match=r"saved as .*global amax.* but holds .*global divisor"):
        te.from_pretrained(tmp_path).load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match=r"saved as .*e4m3 codes.* but holds .*e5m2 codes"):
        packed_layer(nybble.scheme("fp8", format="e5m2")).load_state_dict(packed_layer("fp8").state_dict())
