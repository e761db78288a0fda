"""DDP and FSDP2: weights that are gathered or stored quantized, and checkpoints that resume on other ranks."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from shared_layers import assert_near, calls_of, every_precision, precision
from support import VARIANTS, assert_same
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_api
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import nybble
import nybble.pytorch as te
from nybble import recipe
from nybble.errors import ArgumentError

pytestmark = pytest.mark.cpu_only


def skip_without_uneven_shards():
    if not hasattr(_fsdp_api, "AllGatherInput"):
        pytest.skip("this PyTorch gathers uneven shards unquantized")


def sharded(model, chosen=None, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    if chosen is not None:
        te.gather_weights_quantized(model, chosen)
    return model


class OneScheme(recipe.MXFP8BlockScaling):
    """Stands for a recipe with any scheme for its weights."""

    def schemes(self):
        return {"weight": (self.scheme, self.scheme)}


def _gathered(rank, size):
    whole = torch.nn.Sequential(
        *(te.Linear(columns, rows) for rows, columns in ((10, 32), (2, 32), (300, 141), (384, 16)))
    )
    with torch.no_grad():
        for layer in whole:
            layer.weight[-1] *= 100
    for name, scheme in VARIANTS.items():
        chosen = OneScheme()
        chosen.scheme = scheme
        model = sharded(copy.deepcopy(whole), chosen)
        with calls_of("all_reduce") as reduce, calls_of("all_to_all_single") as exchange:
            model.unshard()
        assert max(reduce.call_count, exchange.call_count) <= 1
        model[0].unshard()
        for layer, original in zip(model, whole, strict=True):
            assert_same(layer.weight.dequantize(), nybble.quantize(original.weight.detach(), scheme).dequantize(), name)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_gathered_weight_is_the_whole_weight_quantized(size):
    if size > 2:
        skip_without_uneven_shards()
    ranks.run(size, _gathered)


def network():
    torch.manual_seed(1)
    converted = te.convert(torch.nn.Sequential(torch.nn.Linear(32, 32)))
    return torch.nn.Sequential(te.LayerNormMLP(32, 10), converted, te.Linear(32, 2))


def train(model, optimizer, chosen, steps):
    """Every rank takes the same batch, so the mean of their gradients is that of one process."""
    losses = []
    for step in steps:
        x = torch.randn(16, 32, generator=torch.Generator().manual_seed(step))
        with precision(chosen):
            loss = (model(x).float() - x[:, :2]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def adam(model):
    return te.optimizers.FusedAdam(model.parameters(), 1e-2, master_weights=True)


def _training(rank, size):
    for chosen in every_precision()[1:]:
        whole, model = network(), sharded(network(), chosen)
        with precision(chosen), torch.no_grad():
            assert chosen.delayed() or torch.equal(model(torch.eye(32)), whole(torch.eye(32))), chosen
        model.reshard()
        # Other recipes' column-wise copies come from the gathered values, and delayed scales skip the weights.
        is_same = chosen.schemes()["weight"][0].block not in ("row", (1, 32)) and not chosen.delayed()
        losses = [train(m, adam(m), chosen, range(3)) for m in (model, whole)]
        assert_near(*losses, 1e-5 if is_same else 0.05, chosen)


def test_training_with_gathered_codes_matches_one_process():
    ranks.run(2, _training)


def _setups(rank, size):
    chosen = recipe.NVFP4BlockScaling(disable_stochastic_rounding=True)
    whole = network()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = sharded(network().to("meta"), chosen, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.to_empty(device="cpu")
    model.load_state_dict(sharded(network(), None, mesh).state_dict())
    x = torch.randn(4, 32).bfloat16()
    with precision(chosen):
        y = model(x)
        assert_same(y, whole.bfloat16()(x))
    assert isinstance(model[2].weight, te.QuantizedTensor)
    y.sum().backward()
    assert model[2].weight.grad.full_tensor().any()

    tied = torch.nn.Sequential(
        te.Linear(8, 8), te.Linear(8, 8), te.Linear(8, 8), te.Linear(8, 8, parameters_split=("a", "b"))
    )
    tied[2].weight = tied[1].weight
    with pytest.raises(ArgumentError, match="not sharded"):
        te.gather_weights_quantized(tied)
    assert te.gather_weights_quantized(sharded(tied)) == ["0.weight"]


def test_meta_models_mixed_precision_and_replicas():
    ranks.run(4, _setups)


def _stored(rank, size):
    for chosen in every_precision()[1:]:
        with te.quantized_model_init(recipe=chosen, preserve_high_precision_init_val=True):
            torch.manual_seed(rank)
            replicated = DistributedDataParallel(torch.nn.Sequential(te.LayerNormMLP(32, 10), te.Linear(32, 2)))
        whole, model = copy.deepcopy(replicated.module), sharded(copy.deepcopy(replicated.module), chosen)
        expected = train(whole, adam(whole), chosen, range(3))
        assert_near(train(model, adam(model), chosen, range(3)), expected, 1e-4, chosen)
        assert_same(train(replicated, adam(replicated), chosen, range(3)), expected)
        codes = [None] * size
        dist.all_gather_object(codes, replicated.module[1].weight.dequantize().tolist())
        assert codes == [whole[1].weight.dequantize().tolist()] * size


def test_stored_weights_train_under_ddp_and_fsdp():
    ranks.run(2, _stored)


def _optimizers(rank, size):
    for make in (adam, lambda model: te.optimizers.FusedSGD(model.parameters(), 0.01, momentum=0.9)):
        whole = torch.nn.Sequential(te.Linear(8, 5, params_dtype=torch.bfloat16))
        model, x = sharded(copy.deepcopy(whole)), torch.randn(4, 8, dtype=torch.bfloat16)
        for layer in (whole, model):
            optimizer = make(layer)
            for _ in range(3):
                optimizer.zero_grad()
                with te.autocast():
                    layer(x).square().sum().backward()
                optimizer.step()
                optimizer.load_state_dict(optimizer.state_dict())
        assert whole[0].bias.any()
        assert_same(model[0].weight.full_tensor(), whole[0].weight)


def test_sharding_changes_no_update_of_a_fused_optimizer():
    ranks.run(2, _optimizers)


def with_fsdp(chosen):
    return sharded(network(), chosen)


def with_stored_weights(chosen):
    with te.quantized_model_init(recipe=chosen):
        return DistributedDataParallel(network())


def with_shared_layers(_):
    shared = {"tp_group": dist.group.WORLD, "set_parallel_mode": True}
    fused = {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "activation": "swiglu", "bias": False}
    block = te.TransformerLayer(32, 24, 12, hidden_dropout=0, attention_dropout=0, kv_channels=4, **fused, **shared)
    return torch.nn.Sequential(torch.nn.Unflatten(0, (8, 2)), block, torch.nn.Flatten(0, 1), te.Linear(32, 2))


def _resumable(rank, size, folder, build, chosen, resumes):
    model = build(chosen)
    optimizer = adam(model)
    if not resumes:
        train(model, optimizer, chosen, range(3))
    elif chosen is not None:
        te.create_scales(model, chosen)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    with te.as_dtensors(state, model):
        (dcp.load if resumes else dcp.save)(state, checkpoint_id=folder)
    if resumes:
        inner = getattr(model, "module", model)  # PyTorch adds DDP's prefix only to parameters and buffers
        set_state_dict(inner, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return train(model, optimizer, chosen, range(3, 6)).tolist()


@pytest.mark.parametrize(
    ("build", "name"),
    [(with_fsdp, "fp8_delayed"), (with_fsdp, "fp8_block"), (with_stored_weights, "mxfp8"), (with_shared_layers, None)],
)
def test_a_distributed_checkpoint_resumes_on_any_number_of_ranks(tmp_path, build, name):
    if build is with_fsdp:
        skip_without_uneven_shards()
    arguments = tmp_path, build, name and recipe.RECIPES[name]()
    expected = ranks.run(3, _resumable, *arguments, False)[0]
    assert ranks.run(3, _resumable, *arguments, True)[0] == expected
    for size in (2, 4):
        assert ranks.run(size, _resumable, *arguments, True)[0] == pytest.approx(expected, rel=1e-4)


def _two_dimensions(rank, size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    chosen, group = recipe.MXFP8BlockScaling(), mesh.get_group("tensor")
    layer = te.LayerNormMLP(32, 64, tp_group=group, set_parallel_mode=True, sequence_parallel=True)
    model, x = sharded(torch.nn.Sequential(copy.deepcopy(layer)), chosen, mesh["data"]), torch.randn(32, 32)
    with precision(chosen):
        outputs = checkpoint(model, x, use_reentrant=False), layer(x)
    assert_same(*outputs)
    sum(outputs).sum().backward()
    assert_same(model[0].fc2_weight.grad.full_tensor(), layer.fc2_weight.grad)


def test_fsdp_gathers_the_shards_of_parallel_layers():
    ranks.run(4, _two_dimensions)
