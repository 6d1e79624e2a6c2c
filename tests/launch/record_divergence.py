"""Records divergence.json: what torch and numpy make of two sets of logits. Needs torch and transformers 5.17."""

import json
from pathlib import Path

import numpy
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM

HERE = Path(__file__).resolve().parent
MODELS = HERE.parent / "data/models"


def figures(reference: torch.Tensor, other: torch.Tensor) -> dict[str, float]:
    order, its_order = (logits.argsort(dim=-1, descending=True, stable=True) for logits in (reference, other))

    def buckets(logits: torch.Tensor) -> Categorical:
        ranked = logits.double().softmax(-1).gather(-1, order)
        return Categorical(probs=torch.cat([ranked[:, :256], ranked[:, 256:].sum(-1, keepdim=True)], -1))

    kl = kl_divergence(buckets(reference), buckets(other)).numpy()
    overlaps = [
        len(set(a) & set(b)) / 10 for a, b in zip(order[:, :10].tolist(), its_order[:, :10].tolist(), strict=True)
    ]
    return {
        "mean": float(kl.mean()),
        "median": float(numpy.median(kl)),
        "p99": float(numpy.percentile(kl, 99)),
        "argmax_same": float((order[:, 0] == its_order[:, 0]).double().mean()),
        "top10_overlap": float(numpy.mean(overlaps)),
    }


def logits_of(name: str, tokens: list[int]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=torch.float32).requires_grad_(False)
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, :-1]


def main() -> None:
    torch.manual_seed(0)
    # In sixteenths, which gives ties, and flat enough for the last bucket to matter.
    reference = (torch.randn(6, 400) * 16).round()
    other = reference + (torch.randn(6, 400) * torch.arange(1, 7)[:, None] * 2).round()
    tokens = json.loads((MODELS / "qwen3/expected.json").read_text())["tokens"]
    recorded = {
        "logits": {"reference": reference.int().tolist(), "other": other.int().tolist()}
        | figures(reference / 16, other / 16),
        "models": figures(logits_of("qwen3", tokens), logits_of("qwen3_5", tokens)),
    }
    (HERE / "divergence.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
