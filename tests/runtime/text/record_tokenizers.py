"""Trains a small tokenizer with each family's pipeline, and records what transformers and tokenizers make of texts."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + SPACES
QWEN35 = CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + SPACES
LLAMA3 = CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + SPACES

TEXTS = [
    "",
    " ",
    "Hello, world! The weather is the same there.",
    "I'm sure they'LL say it's fine, DON'T you? We've, he'd, 'Re, it\u2019s, x'\u017f",
    "1 22 333 4444 1234567 3.14 \u0663\u0664 \u00bd\u00b2 \u2167 a1b22",
    "a  b   c\t\td \n e\r\n\r\n  f\n\n\n   ",
    "a\u00a0\u00a0b\u0085\u0085c\u2028 d\u3000\u3000e \u180e\u180ef \u200b g \x1c\x1d h\x0b\x0c",
    "caf\u00e9 cafe\u0301 s\u0307\u0323 \u212b \ufb01 \u0958 \u2460 \uff21 \ufdfa",
    "\u1112\u1161\u11ab \ud55c\uae00 \uac00\u11a7 \u4f60\u597d\uff0c\u4e16\u754c \u0939\u093f\u0928\u094d\u0926\u0940",
    "newer than Unicode 9: a\u08ca\u0338 e\u1ac0\u0301 \U00011935\U00011930 \U00011938 \u32ff \U0001fbf1",
    "\U0001f600 \U0001f469\u200d\U0001f4bb \U0010ffff \ufeff \x00\x01\x7f \u00ad",
    "def f(x):\n    return x**2  # ...!!!\n\n",
    "aaaaaaaaaaaaaaaaa abababab --a--b- - -",
    "<|im_start|>user\nHi<|im_end|>\n<think>\n</think><|im_end|><|im_end|> <|im_ <|endoftext|>x",
    "a  <l>  b  <r>  \n c <r> <l> cat cats (cat) _cat \u00e9cat cat\u0301 <a><a><b> <late> <eos>",
    "\uff1c|im_end|\uff1e \uff1cthink\uff1e caf\u00e9! cafe\u0301! <|im_end|>\u0338 unmerged unmergedly",
]


def random_texts(count: int) -> list[str]:
    generator = random.Random(1)
    pieces = [text[start : start + 4] for text in TEXTS for start in range(0, len(text), 4)]
    return ["".join(generator.choices(pieces, k=6)) for _ in range(count)]


def byte_level(*, regex: bool = False, prefix: bool = False) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


def split(pattern: str, behavior: str = "Isolated", *, kind: str = "Regex", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def steps(*items: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": list(items)}


def added(content: str, *flags: str) -> Json:
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"content": content} | {name: name in flags for name in names}


CHAT_TOKENS = [added(text, "special") for text in ("<|endoftext|>", "<|im_start|>", "<|im_end|>")]
CHAT_TOKENS += [added("<think>"), added("</think>", "normalized")]


def train(pre_tokenizer: Json, *, all_bytes: bool = True) -> Json:
    tokenizer = Tokenizer(models.BPE())
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"pre_tokenizer": pre_tokenizer}))
    alphabet = pre_tokenizers.ByteLevel.alphabet() if all_bytes else []
    trainer = trainers.BpeTrainer(vocab_size=520 if all_bytes else 200, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXTS if all_bytes else TEXTS[:7], trainer)
    trained: Json = json.loads(tokenizer.to_str())
    return trained


def frame(before: list[str], after: list[str], first_id: int) -> Json:
    ids = {token["content"]: first_id + index for index, token in enumerate(CHAT_TOKENS)}
    single: list[Json] = [{"SpecialToken": {"id": name, "type_id": 0}} for name in before + after]
    single.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    special = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in before + after}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}


def variants(models_by_name: dict[str, Json]) -> dict[str, Json]:
    """Each names a trained model, and says what its files have besides."""
    nfc = {"type": "NFC"}
    size = len(models_by_name["whole"]["vocab"])
    digits = {"type": "Digits", "individual_digits": True}
    result: dict[str, Json] = {
        "qwen2": {"normalizer": nfc, "pre_tokenizer": steps(split(QWEN2), byte_level())},
        "qwen3_5": {"normalizer": nfc, "pre_tokenizer": steps(split(QWEN35), byte_level())},
        "llama3": {
            "pre_tokenizer": steps(split(LLAMA3), byte_level()),
            "post_processor": {"type": "Sequence", "processors": [byte_level(), frame(["<|im_start|>"], [], size)]},
            "model": {"ignore_merges": True},
        },
        "smollm2": {"trained": "partial", "pre_tokenizer": steps(digits, byte_level(regex=True))},
        "gpt2": {
            "trained": "gpt2",
            "pre_tokenizer": byte_level(regex=True),
            "post_processor": byte_level(),
            "added_tokens": [added("<|endoftext|>", "special", "normalized")],
        },
        "unknown": {"trained": "partial", "model": {"unk_token": "!"}},
        "fused_unknown": {"trained": "partial", "model": {"unk_token": "!", "fuse_unk": True}},
        "prefix_space": {
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKD"}, nfc]},
            "pre_tokenizer": steps(digits | {"individual_digits": False}, byte_level(regex=True, prefix=True)),
            "post_processor": frame(["<|im_start|>"], ["<|im_end|>", "<|endoftext|>"], size),
        },
        "flags": {
            "normalizer": {"type": "NFKC"},
            "added_tokens": [
                added("<|im_end|>", "special", "normalized"),
                added("<l>", "lstrip"),
                added("<r>", "rstrip"),
                added("cat", "single_word"),
                added("<a>"),
                added("<a><b>"),
                added("cafe\u0301!", "normalized"),
                added("\n"),
            ],
        },
        "configured": {
            "normalizer": {"type": "NFD"},
            "config": {
                "added_tokens_decoder": {str(size + 5): added("<late>"), str(size + 6): added("<l>", "lstrip")},
                "eos_token": "<eos>",
            },
        },
        "empty_matches": {"pre_tokenizer": steps(split("a*"), byte_level())},
        "string_pattern": {"pre_tokenizer": steps(split(".", kind="String"), byte_level(prefix=True))},
    }
    for behavior in ("Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"):
        for invert in (False, True):
            name = behavior + ("_inverted" if invert else "")
            result[name] = {"pre_tokenizer": steps(split(r"[\s-]", behavior, invert=invert), byte_level(prefix=True))}
    return result


def trained_models() -> dict[str, Json]:
    result = {
        # Its merges cross every boundary, so that a word split in the wrong place changes the tokens.
        "whole": train(byte_level())["model"],
        "gpt2": train(byte_level(regex=True))["model"],
        "partial": train(byte_level(), all_bytes=False)["model"],
    }
    result["whole"]["vocab"]["\u0120unmerged"] = len(result["whole"]["vocab"])
    result["gpt2"]["merges"] = [" ".join(merge) for merge in result["gpt2"]["merges"]]
    return result


def record(name: str, variant: Json, models_by_name: dict[str, Json], texts: list[str]) -> Json:
    trained = variant.pop("trained", "whole")
    config = variant.pop("config", {})
    model = models_by_name[trained]
    parts = {"pre_tokenizer": byte_level(), "decoder": byte_level(), "model": {}, "added_tokens": CHAT_TOKENS} | variant
    parts["added_tokens"] = [token | {"id": len(model["vocab"]) + i} for i, token in enumerate(parts["added_tokens"])]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tokenizer.json")
        file.write_text(json.dumps(parts | {"model": model | parts["model"]}))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        library = (
            PreTrainedTokenizerFast.from_pretrained(folder).backend_tokenizer
            if config
            else Tokenizer.from_file(str(file))
        )
    ids = [library.encode(text).ids for text in texts]
    return {"name": name, "trained": trained, "parts": parts, "config": config, "ids": ids}


def decodings() -> list[Json]:
    generator = random.Random(2)
    edges = b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xdf\xe0\xe1\xed\xf0\xf1\xf4\xf5\xff"
    samples = [bytes(generator.choices(edges, k=24)) for _ in range(40)]
    return [{"bytes": list(sample), "text": sample.decode(errors="replace")} for sample in samples]


def main() -> None:
    texts = TEXTS + random_texts(8)
    trained = trained_models()
    recorded = {
        "texts": texts,
        "models": trained,
        "tokenizers": [record(name, variant, trained, texts) for name, variant in variants(trained).items()],
        "decodings": decodings(),
    }
    Path(__file__).with_name("tokenizers.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
