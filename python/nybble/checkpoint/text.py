"""Text for calibration and evaluation."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from nybble._arguments import check_type
from nybble.checkpoint.json_files import copy_json
from nybble.errors import ArgumentError

_MOST_CHARACTERS_A_TOKEN = 12  # of a long file, only so much is tokenized
_MOST_BYTES = 2**30


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file, without its byte-order mark and with "\\n" for every line ending."""
    try:
        if os.path.getsize(path) > _MOST_BYTES:
            raise ArgumentError(f"{path} is larger than 1 GiB; a few MB of it are plenty")
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from None
    if "\0" in text:
        raise ArgumentError(f"{path} is not UTF-8 text: it holds a zero byte")
    if not text.strip():
        raise ArgumentError(f"{path} is empty, expected text")
    return text


def reference_manual() -> str:
    """Text that every Python has: its language reference, without the paragraphs that it repeats."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def windows_of(text: str, tokenizer: Any, samples: int, length: int) -> torch.Tensor:
    """Token ids [samples, length], from places spread over the text. A short text gives fewer, or one shorter.

    Each window starts with the token that the tokenizer puts before a text, if there is one.
    """
    for name, value, least in (("samples", samples, 1), ("length", length, 2)):
        check_type(name, value, int)
        if value < least:
            raise ArgumentError(f"{name} is {value}, expected {least} or more")
    span, share = length * _MOST_CHARACTERS_A_TOKEN, len(text) // samples
    if share > span:
        text = "".join(text[i * share : i * share + span] for i in range(samples))
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], device="cpu")
    if len(start) + len(tokens) < 2:
        raise ArgumentError(f"the text has {len(tokens)} tokens, expected 2 or more")
    size = min(length - len(start), len(tokens))
    count = min(samples, len(tokens) // size)
    windows = tokens.unfold(0, size, len(tokens) // count)[:count]
    return torch.cat([windows.new_tensor(start).expand(count, -1), windows], dim=1)


def read_tokens(path: str | os.PathLike[str], tokenizer: Any, samples: int = 32, length: int = 512) -> torch.Tensor:
    """The `calibration` of `te.quantize_weights` from a text file: `samples` windows of `length` tokens, or fewer."""
    return windows_of(read_text(path), tokenizer, samples, length)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    import transformers

    with tempfile.TemporaryDirectory() as temporary:
        (cleaned := Path(temporary, folder.resolve().name)).mkdir()
        for path in folder.absolute().iterdir():
            (copy_json if path.suffix == ".json" and path.is_file() else os.symlink)(path, cleaned / path.name)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(cleaned, trust_remote_code=trust_remote_code)
        except Exception as error:  # the tokenizers package raises nothing narrower
            reason = str(error).replace(str(cleaned), str(folder))
            raise ArgumentError(f"{folder} has no tokenizer that transformers can load: {reason}") from None
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # without files, it makes an empty one
        raise ArgumentError(f"{folder} has no tokenizer files")
    return tokenizer


def longest_window(config: Any, wanted: int) -> int:
    """`wanted`, unless the model has fewer positions."""
    return min(wanted, getattr(config.get_text_config(), "max_position_embeddings", None) or wanted)
