import functools
import gc

import pytest
import torch
from layers import assert_same_records, every_recipe, run, train, two_layers
from support import VARIANTS, assert_same
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import nybble.pytorch as te
from nybble import _core, recipe
from nybble.pytorch.functional.buffer_sizes import columnwise_nbytes

compile_whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
STATEFUL = pytest.mark.parametrize("make_recipe", [recipe.DelayedScaling, recipe.NVFP4BlockScaling])


@pytest.fixture(autouse=True)
def _fresh_compiler(request):
    if request.config.getoption("device") != "cpu" and not torch.cuda.is_available():
        pytest.skip("the shape functions cannot know that a CPU tensor is on an emulated GPU")
    torch.compiler.reset()


def assert_trains_like_eager(chosen, build, outer=None):
    """`build(model)` gives the forward function under test. `outer` is the recipe of the loop around it."""
    expected = train(two_layers(), chosen, range(4))
    model = two_layers()
    assert_same_records(train(model, outer or chosen, range(4), build(model)), expected)


@every_recipe
def test_compiled_training_has_eagers_bits(make_recipe):
    assert_trains_like_eager(make_recipe(), compile_whole)


@STATEFUL
def test_inductor_has_eagers_bits(make_recipe):
    assert_trains_like_eager(make_recipe(), functools.partial(torch.compile, fullgraph=True))


@every_recipe
@pytest.mark.parametrize("made_inside", [False, True])
def test_the_context_may_be_inside_the_compiled_function(make_recipe, made_inside):
    chosen = make_recipe()

    def build(model):
        @compile_whole
        def forward(x):
            with te.autocast(recipe=make_recipe() if made_inside else chosen):
                return model(x)

        return forward

    assert_trains_like_eager(chosen, build, outer=recipe.MXFP8BlockScaling(fp8_format=recipe.Format.HYBRID))


@STATEFUL
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_model(make_recipe, reentrant):
    assert_trains_like_eager(
        make_recipe(), lambda model: functools.partial(checkpoint, compile_whole(model), use_reentrant=reentrant)
    )


@STATEFUL
def test_a_checkpoint_inside_a_compiled_model(make_recipe):
    assert_trains_like_eager(
        make_recipe(), lambda model: compile_whole(lambda x: checkpoint(model, x, use_reentrant=False))
    )


@STATEFUL
def test_one_graph_serves_every_layer_step_and_token_count(make_recipe):
    counter = CompileCounterWithBackend("aot_eager")
    for tokens in (17, 33, 100):
        layer, twin = two_layers(tokens), two_layers(tokens)
        compiled = torch.compile(layer, fullgraph=True, backend=counter, dynamic=True)
        for _ in range(2):
            x, results = torch.randn(2, tokens, 64), []
            for model in (compiled, twin):
                torch.manual_seed(1)
                results.append(run(model, x, x, make_recipe()))
            for actual, expected in zip(*results, strict=True):
                assert_same(actual, expected)

    assert counter.frame_count == 1


def test_a_compiled_model_follows_the_context_and_evaluates_without_recording():
    model, x = two_layers(), torch.randn(4, 64)
    compiled = compile_whole(model)
    for chosen in (None, recipe.MXFP4BlockScaling(), recipe.DelayedScaling(), None):
        with te.autocast(chosen is not None, recipe=chosen), torch.no_grad():
            assert_same(compiled(x), model(x))

    assert not any("delayed" in key for key in model.state_dict())


def test_cached_weights_and_transposed_weights_under_inductor():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    layer, x, grad = te.convert(conv1d(24, 40)), torch.randn(9, 40), torch.randn(9, 24)
    expected = run(layer, x, grad, recipe.MXFP8BlockScaling())
    compiled = torch.compile(layer, fullgraph=True)

    for first in (True, False, False):
        results = run(compiled, x, grad, recipe.MXFP8BlockScaling(), is_first_microbatch=first)
        for actual, wanted in zip(results, expected, strict=True):
            assert_same(actual, wanted)


@pytest.mark.cpu_only
@pytest.mark.parametrize("scheme", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("shape", [(1, 1), (33, 131), (0, 5), (256, 64)])
def test_the_shape_function_knows_the_size_of_a_buffer(scheme, shape):
    table = _core.Recipe([scheme.native] * 6, None)

    _, buffer = _core.quantize_weight(table, torch.ones(shape), 0, None, None)

    assert len(buffer) == columnwise_nbytes(scheme, *shape, packed=False)


@STATEFUL
def test_the_context_may_be_inside_a_compiled_checkpoint(make_recipe):
    chosen = make_recipe()

    def build(model):
        def region(x):
            with te.autocast(recipe=chosen):
                return model(x)

        return compile_whole(lambda x: checkpoint(region, x, use_reentrant=False))

    assert_trains_like_eager(chosen, build, outer=recipe.MXFP8BlockScaling())


def test_a_graph_break_inside_the_context_keeps_it():
    def build(model):
        def forward(x):
            with te.autocast(recipe=recipe.MXFP4BlockScaling()):
                x = model[:2](x)
                torch._dynamo.graph_break()
                return model[2](x)

        return torch.compile(forward, backend="aot_eager")

    assert_trains_like_eager(recipe.MXFP4BlockScaling(), build, outer=recipe.MXFP8BlockScaling())


def test_other_tracers_see_the_layer():
    model, x, other = two_layers(), torch.randn(4, 64), torch.randn(4, 64)
    with te.autocast(), torch.no_grad():
        expected = model(other)
        traced, exported = make_fx(model)(x), torch.export.export(model, (x,)).module()
    del model
    gc.collect()

    assert_same(traced(other), expected)
    assert_same(exported(other), expected)
