"""LoRA on frozen packed weights, through peft and transformers' Trainer."""

import peft
import pytest
import torch
import transformers
from checkpoints import TOKENS, Files, error, logits

import nybble
import nybble.pytorch as te

pytestmark = pytest.mark.cpu_only


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "dialect", "targets"),
    [
        ("llama", "ct-nvfp4", "all-linear"),
        ("gpt2", "ct-mxfp4", "all-linear"),
        ("mixtral", "deepseek", ["q_proj", "v_proj"]),
        ("gpt_oss", "gpt-oss", "all-linear"),
    ],
)
def test_adapters_get_the_gradients_that_the_decoded_model_gives(tmp_path, family, dialect, targets):
    files = Files(family, dialect)
    packed = te.from_pretrained(files.write(tmp_path), activations=False)
    models = [with_lora(model, targets, init_lora_weights=False) for model in (packed, files.model)]

    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()

    ours, theirs = ({name: p.grad for name, p in model.named_parameters() if p.requires_grad} for model in models)
    assert ours.keys() == theirs.keys()
    assert max(error(ours[name], theirs[name]) for name in theirs) < 1e-4


@pytest.mark.parametrize(("family", "dialect"), [("llama", "modelopt-nvfp4"), ("mixtral", "ct-fp8")])
def test_trainer_trains_an_adapter_that_saves_and_loads(tmp_path, family, dialect):
    source = Files(family, dialect).write(tmp_path / "base")
    model = with_lora(te.from_pretrained(source, dtype=torch.bfloat16))
    frozen = {name: x.clone() for name, x in model.state_dict().items() if "lora" not in name}
    before = model(TOKENS, labels=TOKENS).loss.item()
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=12, learning_rate=0.03, gradient_checkpointing=True, use_cpu=True, report_to=[]
    )

    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in TOKENS])
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(te.from_pretrained(source, dtype=torch.bfloat16), tmp_path / "adapter")

    assert model.eval()(TOKENS, labels=TOKENS).loss < 0.85 * before
    assert all(torch.equal(model.state_dict()[name], x) for name, x in frozen.items())
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.peft_config["default"].base_model_name_or_path == str(source)


def test_transformers_own_adapter_calls_work(tmp_path):
    source = Files("llama", "ct-nvfp4a16").write(tmp_path / "base")
    model, other = te.from_pretrained(source), te.from_pretrained(source)

    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    other.load_adapter(str(tmp_path / "adapter"))

    assert torch.equal(logits(other), logits(model))
    assert not torch.equal(logits(other), logits(te.from_pretrained(source)))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_methods_that_read_the_base_weight_are_refused(tmp_path, options):
    model = te.from_pretrained(Files("llama", "ct-nvfp4a16").write(tmp_path))

    with pytest.raises((nybble.NybbleError, TypeError), match="packed"):
        with_lora(model, **options)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_and_unloading_works(tmp_path, safe_merge):
    base = te.from_pretrained(Files("llama", "ct-nvfp4a16").write(tmp_path))
    plain = logits(base)
    model = with_lora(base, init_lora_weights=False)
    adapted = logits(model)

    with pytest.raises(nybble.NybbleError, match="Merging an adapter"):
        model.merge_and_unload(safe_merge=safe_merge)

    assert torch.equal(logits(model), adapted)
    assert torch.equal(logits(model.unload()), plain)
