"""PyTorch's own `checkpoint` must change nothing, though it runs layers again outside `te.autocast`."""

import concurrent.futures
import functools

import pytest
import torch
from layers import assert_same_records, every_recipe, snapshot, train, two_layers
from torch.utils.checkpoint import checkpoint

import nybble.pytorch as te
from nybble import recipe


def whole(wrap, model, x):
    return wrap(model, x)


def layer_by_layer(wrap, model, x):
    return wrap(model[2], wrap(model[:2], x))


def one_layer_twice(wrap, model, x):
    return wrap(model, wrap(model, x))


def nested(wrap, model, x):
    return wrap(lambda x: layer_by_layer(wrap, model, x).sin(), x)


def last_layer_exempt(wrap, model, x):
    return wrap(lambda x: te.autocast(enabled=False)(model[2])(model[:2](x)), x)


def context_inside(wrap, model, x):
    with te.autocast(enabled=False):
        return wrap(te.autocast(recipe=recipe.DelayedScaling(amax_history_len=2))(model), x)


def two_precisions(wrap, model, x):
    return wrap(lambda x: model(x) + te.autocast(enabled=False)(model)(x) + model(x / 2), x)


def unwrapped(function, x):
    return function(x)


both_kinds = pytest.mark.parametrize(
    "wrap", [functools.partial(checkpoint, use_reentrant=flag) for flag in (True, False)], ids=["reentrant", "hooks"]
)


@every_recipe
@both_kinds
@pytest.mark.parametrize(
    "arrange", [whole, layer_by_layer, one_layer_twice, nested, last_layer_exempt, context_inside, two_precisions]
)
def test_recompute_changes_nothing(make_recipe, wrap, arrange):
    histories = []
    for wrapper in (unwrapped, wrap):
        model = two_layers()
        histories.append(train(model, make_recipe(), range(4), functools.partial(arrange, wrapper, model)))

    assert_same_records(*histories)


@both_kinds
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)])
def test_each_of_several_forward_passes_is_repeated_as_it_ran(wrap, order):
    recipes = [recipe.DelayedScaling(), None, recipe.MXFP4BlockScaling(), recipe.DelayedScaling()]
    histories = []
    for wrapper in (unwrapped, wrap):
        model, records = two_layers(), []
        for step in range(2):
            inputs = [(4.0 ** (i + step) * torch.randn(8, 64)).requires_grad_() for i in range(4)]
            outputs = [
                te.autocast(chosen is not None, recipe=chosen)(wrapper)(model, x)
                for chosen, x in zip(recipes, inputs, strict=True)
            ]
            for i in order:
                outputs[i].square().sum().backward()
                records.append(snapshot(model) | {"dx": inputs[i].grad})
        histories.append(records)

    assert_same_records(*histories)


@both_kinds
def test_evaluation_through_a_checkpoint_records_no_amax(wrap):
    model = two_layers()

    with torch.no_grad(), te.autocast(recipe=recipe.DelayedScaling()):
        wrap(model, torch.randn(4, 64, requires_grad=True))

    assert not any("delayed" in key for key in model.state_dict())


DELAYED = recipe.DelayedScaling(amax_history_len=4)


def only_context_inside(wrap, model, x, _):
    return wrap(te.autocast(recipe=DELAYED)(model), x)


def in_eval_mode(wrap, model, x, _):
    return te.autocast(recipe=DELAYED)(wrap)(model.eval(), x)


def cached_weights(wrap, model, x, first):
    return te.autocast(recipe=DELAYED)(wrap)(lambda x: model[2](model[0](x, first), first), x)


def on_a_new_thread(wrap, model, x, _):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(te.autocast(recipe=DELAYED)(wrap), model, x).result()


@both_kinds
@pytest.mark.parametrize("forward", [only_context_inside, in_eval_mode, cached_weights, on_a_new_thread])
def test_delayed_scales_move_as_without_a_checkpoint(wrap, forward):
    histories = []
    for wrapper in (unwrapped, wrap):
        model, records = two_layers(), []
        for micro in range(6):
            x = (2.0**micro * torch.randn(8, 64)).requires_grad_()
            forward(wrapper, model, x, micro % 3 == 0).square().sum().backward()
            records.append(snapshot(model) | {"dx": x.grad})
        histories.append(records)

    assert_same_records(*histories)
