"""Writes four layers of Qwen3.8-Flash-Next at their real dimensions, with random weights, and scores them.

The experts are AWQ and the n-gram table is FP8. transformers scores the dequantized weights in FP32, which takes
about 55 GB of GPU memory; the folder takes 9 GB. Both shrink with --experts and --vocabulary.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
from random_models import AWQ_CONFIG, Config, random_model, random_tokens, write_checkpoint, write_expected

REAL_CONFIG = Path(__file__).resolve().parents[2] / "configs/models/qwen3.8-flash-next.json"
LAYERS = 4


def four_layer_config(arguments: argparse.Namespace) -> Config:
    config: Config = json.loads(arguments.config.read_text())
    text = config["text_config"]
    text.pop("layer_types", None)
    text.update(model_type="qwen4_exp_text", num_hidden_layers=LAYERS, ngram_vocab_size_base=10000)
    if arguments.experts:
        text["num_experts"] = arguments.experts
    if arguments.vocabulary:
        text.update(vocab_size=arguments.vocabulary, eos_token_id=arguments.vocabulary - 1)
    return config | {"quantization_config": AWQ_CONFIG}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--experts", type=int, help="in each layer, at least 10")
    parser.add_argument("--vocabulary", type=int)
    parser.add_argument("--tokens", type=int, default=2300, help="attention is sparse past 2051")
    parser.add_argument("--config", type=Path, default=REAL_CONFIG, help="to take the dimensions from")
    arguments = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    start = time.monotonic()

    def report(step: str) -> None:
        print(f"{time.monotonic() - start:5.1f} s  {step}", file=sys.stderr)

    config = four_layer_config(arguments)
    model = random_model(config, device)
    # The indexer hides only a few of the tokens, so the one attention layer must weigh more for that to show.
    model.model.layers[-1].self_attn.o_proj.weight.mul_(2)
    report(f"made the weights on {device}")
    write_checkpoint(model, config, arguments.folder, files=LAYERS)
    report(f"wrote {arguments.folder}")
    write_expected(model, random_tokens(model, arguments.tokens, [arguments.tokens // 3]), arguments.folder)
    report(f"scored {arguments.tokens} tokens")


if __name__ == "__main__":
    main()
