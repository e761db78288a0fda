"""Promises that hold for each kind of linear layer alike."""

import copy
import functools
import pickle

import pytest
import safetensors.torch
import torch
from layers import LAYERS, assert_all_same, assert_same_records, every_layer, make_layer, matrices, run, train
from support import assert_same
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import nybble.pytorch as te
from nybble import recipe
from nybble.pytorch.functional import passes

STATEFUL = pytest.mark.parametrize("chosen", [recipe.DelayedScaling(), recipe.NVFP4BlockScaling()], ids=["8", "4"])
new_layers = pytest.mark.parametrize("kind", [kind for kind in LAYERS if kind != "linear"])
compile_whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture
def compiler(request):
    if request.config.getoption("device") != "cpu" and not torch.cuda.is_available():
        pytest.skip("the shape functions cannot know that a CPU tensor is on an emulated GPU")
    torch.compiler.reset()


@new_layers
@pytest.mark.parametrize("make_recipe", recipe.RECIPES.values(), ids=recipe.RECIPES)
def test_strides_change_nothing(kind, make_recipe):
    base, layer = torch.randn(64, 128), make_layer(kind)
    views = [base[:, :32].T, base[:32, ::2], base.flatten()[1:2049].view(32, 64), torch.ones(()).expand(32, 64)]
    for x, grad in zip(views, reversed(views), strict=True):
        results = []
        for arrange in (lambda t: t, torch.Tensor.contiguous):
            torch.manual_seed(1)
            results.append(run(copy.deepcopy(layer), arrange(x), arrange(grad), make_recipe()))
        assert_all_same(*results)


@new_layers
@STATEFUL
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("remakes", [False, True])
def test_recompute_changes_nothing(kind, chosen, reentrant, remakes, monkeypatch):
    if remakes:
        monkeypatch.setattr(passes, "MIN_REUSE_TO_REMAKE", 0)
    histories = []
    for wrap in (lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=reentrant)):
        layer = make_layer(kind)
        histories.append(train(layer, chosen, range(4), lambda x, w=wrap, f=layer: w(f, w(f, x))))

    assert_same_records(*histories)


@new_layers
@pytest.mark.parametrize("make_recipe", recipe.RECIPES.values(), ids=recipe.RECIPES)
def test_micro_batches_accumulate_alike_with_cached_weights(kind, make_recipe):
    chosen = make_recipe(amax_history_len=3, margin=1) if make_recipe is recipe.DelayedScaling else make_recipe()
    histories = []
    for cached in (False, True):
        layer, records = make_layer(kind), []
        optimizer = torch.optim.AdamW(layer.parameters(), lr=2e-3, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            for micro in range(3):
                with te.autocast(recipe=chosen):
                    y = layer(torch.randn(16, 64), is_first_microbatch=micro == 0 if cached else None)
                y.square().sum().backward()
                records.append({"y": y.detach(), "dw": matrices(layer)[0].grad.clone()})
            optimizer.step()
        histories.append(records)

    if not chosen.delayed():
        assert_same_records(*histories)
    for plain, cached in zip(*histories, strict=True):
        assert all((cached[name] - plain[name]).norm() < 0.25 * plain[name].norm() for name in plain)


@pytest.mark.parametrize(
    ("kind", "stored"), [(kind, False) for kind in LAYERS] + [(kind, True) for kind in ("linear", "mlp", "grouped")]
)
@STATEFUL
def test_evaluation_leaves_training_alone(kind, stored, chosen):
    histories = []
    for evaluate in (False, True):
        with te.quantized_model_init(stored, chosen):
            layer, records = make_layer(kind), []
        for step, mode in enumerate((torch.no_grad, torch.inference_mode)):
            if evaluate:
                with mode(), te.autocast(recipe=chosen):
                    layer(torch.full((3, 64), 100.0).tril(), False)
            records += train(layer, chosen, [step], forward=lambda x, layer=layer: layer(x, False))
        histories.append(records)

    assert_same_records(*histories)


@pytest.mark.parametrize(("kind", "stored"), [(kind, False) for kind in LAYERS] + [("mlp", True), ("grouped", True)])
def test_training_resumes_exactly_through_safetensors(kind, stored):
    chosen = recipe.DelayedScaling(amax_history_len=4)
    with te.quantized_model_init(stored, chosen):
        layer, between, resumed = (make_layer(kind, seed=seed) for seed in range(3))
    train(layer, chosen, range(3))

    first = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    between.load_state_dict(first)
    second = safetensors.torch.load(safetensors.torch.save(between.state_dict()))
    resumed.load_state_dict(second)

    assert_same_records([second], [first])
    assert_same_records(train(resumed, chosen, range(3, 5)), train(layer, chosen, range(3, 5)))


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("_extra_state was unpickled",)


@every_layer
def test_transformer_engines_checkpoints_load_strictly_and_unread(kind):
    layer, other = make_layer(kind), make_layer(kind, seed=1)
    pickled = torch.frombuffer(bytearray(pickle.dumps(Explosive())), dtype=torch.uint8)

    layer.load_state_dict(te.plain_state_dict(other))
    layer.load_state_dict(other.state_dict() | {"_extra_state": None})
    with pytest.warns(UserWarning, match="scales restart"):
        layer.load_state_dict(other.state_dict() | {"_extra_state": pickled})

    assert list(te.plain_state_dict(layer)) == [name for name, _ in layer.named_parameters()]
    assert_all_same(layer.parameters(), other.parameters())


@every_layer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_keeps_its_scales_and_its_own_weights_through_to(kind, clone):
    layer, chosen = make_layer(kind, delay_wgrad_compute=True), recipe.DelayedScaling()
    train(layer, chosen, range(2))
    twin, x = clone(layer), torch.randn(24, 64).bfloat16()
    results = []
    for each in (layer, twin):
        each.to(torch.bfloat16).zero_grad()
        with te.autocast(recipe=chosen):
            results.append(each(x))

    results[1].sum().backward()
    twin.backward_dw()

    assert_same(*results)
    assert all(weight.grad is None for weight in matrices(layer))
    assert all(weight.grad.dtype == torch.bfloat16 for weight in matrices(twin))


@every_layer
@pytest.mark.parametrize("enabled", [False, True])
def test_meta_layers_give_shapes_and_can_be_created(kind, enabled):
    layer = LAYERS[kind](64, device="meta")
    x = torch.empty(2, 5, 64, device="meta", requires_grad=True)

    with te.autocast(enabled):
        layer(x).sum().backward()
    assert all(p.grad.shape == p.shape and p.grad.is_meta for p in [x, *layer.parameters()])

    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    assert_all_same(layer.parameters(), LAYERS[kind](64).parameters())


@pytest.mark.usefixtures("compiler")
@new_layers
@STATEFUL
def test_compiled_training_has_eagers_bits(kind, chosen):
    expected = train(make_layer(kind), chosen, range(3))
    layer = make_layer(kind)

    assert_same_records(train(layer, chosen, range(3), compile_whole(layer)), expected)


VARIANTS = {
    "unquantized": lambda: te.autocast(False),
    "calibrating": lambda: te.autocast(False, calibrating=True),
    "override": lambda: te.autocast(recipe=recipe.MXFP8BlockScaling(backward_override="dequantized")),
    "quantized": lambda: te.autocast(recipe=recipe.MXFP8BlockScaling()),
}


def two_steps(layer, forward, variant, input_grad=True):
    results = []
    for weight in matrices(layer):
        weight.main_grad = torch.ones(weight.shape)
    for first in (True, False):
        x = torch.randn(24, 64, requires_grad=input_grad)
        with VARIANTS[variant]():
            results.append(forward(x, first))
        results[-1].square().sum().backward()
        results += [x.grad] if input_grad else []
    for _ in range(2):
        layer.backward_dw()
    gradients = [getattr(p, name, None) for p in layer.parameters() for name in ("grad", "main_grad")]
    return [*results, *(gradient for gradient in gradients if gradient is not None), *layer.state_dict().values()]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("kind", "variant", "options"),
    [
        ("mlp", "unquantized", ""),
        ("grouped", "unquantized", ""),
        ("split", "calibrating", ""),
        ("stacked", "override", ""),
        ("mlp", "quantized", "stored"),
        ("grouped", "override", "stored"),
        ("grouped", "quantized", "stored fuse"),
        ("mlp", "unquantized", "fuse"),
        ("split", "quantized", "fuse delay"),
        ("stacked", "unquantized", "delay"),
        ("linear", "quantized", "fuse alone"),
        ("linear", "quantized", "fuse placeholder"),
    ],
)
def test_compiled_options_have_eagers_bits(kind, variant, options):
    flags = {"fuse_wgrad_accumulation": "fuse" in options, "delay_wgrad_compute": "delay" in options}
    results = []
    for wrap in (lambda layer: layer, compile_whole):
        with te.quantized_model_init("stored" in options, recipe.MXFP8BlockScaling()):
            layer = make_layer(kind, bias="alone" not in options, **flags)
        if "placeholder" in options:
            layer.weight.grad_added_to_main_grad, layer.weight.zero_out_wgrad = False, True
        results.append(two_steps(layer, wrap(layer), variant, input_grad="alone" not in options))

    assert_all_same(*results)


@pytest.mark.usefixtures("compiler")
def test_one_graph_serves_every_routing_and_token_count():
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.nn.ModuleList([make_layer("mlp"), te.GroupedLinear(3, 64, 64)])
    model.forward = lambda x, m_splits: model[1](model[0](x), m_splits)
    compiled = torch.compile(model, fullgraph=True, backend=counter, dynamic=True)
    counts = set()
    for m_splits in ([5, 0, 12], [1, 1, 31], [129, 33, 0]):
        x = torch.randn(sum(m_splits), 64)
        results = [
            run(each, x, x, recipe.MXFP4BlockScaling(), m_splits=torch.tensor(m_splits)) for each in (compiled, model)
        ]
        assert_all_same(*results)
        counts.add(counter.frame_count)

    assert len(counts) == 1


@pytest.mark.usefixtures("compiler")
def test_inductor_has_eagers_bits():
    results = []
    for wrap in (lambda function: function, functools.partial(torch.compile, fullgraph=True)):
        mlp, experts = (make_layer(kind, bias=False, delay_wgrad_compute=True) for kind in ("mlp", "stacked"))
        both = torch.nn.ModuleList([mlp, experts])
        both.backward_dw = lambda both=both: [layer.backward_dw() for layer in both]
        results.append(two_steps(both, wrap(lambda x, first, f=mlp, g=experts: g(f(x, first), first)), "quantized"))

    assert_all_same(*results)
