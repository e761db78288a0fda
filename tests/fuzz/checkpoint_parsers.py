"""Atheris' targets for checkpoints; NYBBLE_FUZZ names one. Each may raise nybble's own errors, and no other."""

import contextlib
import copy
import gc
import json
import logging
import os
import sys
import tempfile
import types
import warnings
from pathlib import Path

import atheris
import safetensors.torch
import torch
import transformers

import nybble
import nybble.pytorch as te
from nybble.checkpoint import dialects, loading, reader, source  # noqa: F401

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
from checkpoints import DIALECTS, Files, tiny_model

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    16,
    128,
    2**31,
    2**63,
    10**30,
    0.5,
    float("nan"),
    [],
    {},
    [[]],
    [1],
    [16, 16],
    [0, 0],
]
ODD_VALUES += ["", "*", "[", "re:(", "re:a{99999999999}", "\0", "\ud800", "x" * 5000, ["*"], [None], {"": {}}]
QUANTIZATIONS = [quantization for quantization, _ in DIALECTS.values()]


def places_in(value):
    """Each holder and key within it."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


KNOWN = [(key, holder[key]) for holder, key in places_in(QUANTIZATIONS) if isinstance(key, str)]


def edited(value, choices):
    """A copy in which a few members are dropped, added or replaced."""
    value = copy.deepcopy(value)
    for _ in range(choices.ConsumeIntInRange(1, 3)):
        holder, key = choices.PickValueInList(list(places_in(value)) or [({"": 0}, "")])
        name, known = choices.PickValueInList(KNOWN)
        match choices.ConsumeIntInRange(0, 4):
            case 0:
                del holder[key]
            case 1:
                holder[key] = choices.ConsumeUnicode(12)
            case 2:
                holder[name if isinstance(holder, dict) else key] = copy.deepcopy(known)
            case _:
                holder[key] = copy.deepcopy(choices.PickValueInList(ODD_VALUES))
    return value


def fuzz_header(folder):
    tensors = {"a": torch.ones(2, 3), "b": torch.ones(0, 4, dtype=torch.uint8), "c": torch.tensor(1).bfloat16()}
    whole = safetensors.torch.save(tensors)
    header, body = json.loads(whole[8:-26]), whole[-26:]
    index = {"weight_map": dict.fromkeys(tensors, "shard")}

    def run(data):
        choices = atheris.FuzzedDataProvider(data)
        part = choices.ConsumeIntInRange(0, 3)
        text = data[:-1] if part == 0 else json.dumps(edited(header, choices) if part == 1 else header).encode()
        content = data[:-1] if part == 2 else len(text).to_bytes(8, "little") + text + body
        (folder / "shard").write_bytes(content)
        (folder / reader.INDEX).write_text(json.dumps(edited(index, choices) if part == 3 else index))
        ours = {name: entry.read() for name, entry in reader.Checkpoint(folder).items()}
        with contextlib.suppress(safetensors.SafetensorError):
            for name, theirs in safetensors.deserialize(content) if ours else ():
                assert (list(ours[name].shape), bytes(reader.bytes_of(ours[name]))) == (theirs["shape"], theirs["data"])

    return run


def fuzz_quantization(folder):
    def run(data):
        choices = atheris.FuzzedDataProvider(data)
        config = edited({"quantization_config": choices.PickValueInList(QUANTIZATIONS)}, choices)
        quantization = dialects.Quantization.take_from(config, folder)
        for name in ("model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.1.up_proj"):
            quantization.setting_for(name, [name], ["Linear"])

    return run


def fuzz_model(folder):
    pairs = [("llama", "ct-nvfp4"), ("mixtral", "modelopt-nvfp4"), ("gpt_oss", "gpt-oss"), ("llama", "deepseek")]
    tiny_model("llama").save_pretrained(folder / "plain")
    paths = [folder / "plain", *(Files(*pair).write(folder / pair[1]) for pair in pairs)]
    models = [(path, reader.read_config(path)) for path in paths]

    def run(data):
        choices = atheris.FuzzedDataProvider(data)
        path, config = choices.PickValueInList(models)
        (path / "config.json").write_text(json.dumps(edited(config, choices)))
        (source.Source if path.name == "plain" and choices.ConsumeBool() else te.from_pretrained)(path)

    return run


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    folder = Path(tempfile.mkdtemp())
    target = {"header": fuzz_header, "quantization": fuzz_quantization, "model": fuzz_model}[os.environ["NYBBLE_FUZZ"]]
    run = target(folder)

    def unless_refused(data):
        with contextlib.suppress(nybble.NybbleError):
            run(data)

    for function in gc.get_objects():  # Atheris' import hook misses an editable install
        if type(function) is types.FunctionType and str(function.__module__).startswith("nybble.checkpoint"):
            atheris.instrument_func(function)
    atheris.Setup(sys.argv, unless_refused)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
