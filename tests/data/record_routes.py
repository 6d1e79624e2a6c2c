"""Records which experts a trained model chooses: record_routes.py MODEL FILE. Needs torch and transformers 5.17.

The file is a line "experts layers top_k", then a byte for each of [tokens, layers, top_k]. Its thirds are the routes of
three texts from Python's library: prose, other prose, and code.
"""

import argparse
import inspect
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 640
TEXTS = (topics["execmodel"], topics["objects"] + topics["exceptions"], inspect.getsource(argparse.HelpFormatter))


def record(name: str, file: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    routers = [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]
    chosen: list[torch.Tensor] = []
    for router in routers:
        router.register_forward_hook(lambda _, __, results: chosen.extend(r for r in results if r.dtype == torch.int64))
    content = f"{routers[0].num_experts} {len(routers)} {routers[0].top_k}\n".encode()
    for text in TEXTS:
        chosen.clear()
        tokens = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS]
        assert tokens.numel() == TOKENS
        with torch.no_grad():
            model(tokens, logits_to_keep=1)
        content += torch.stack(chosen, dim=1).to(torch.uint8).numpy().tobytes()
    file.write_bytes(content)


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
