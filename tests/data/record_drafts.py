"""Records tests/data/models/*_mtp: tiny checkpoints with an MTP head, its drafts, and llama.cpp's GGUF of each.

Needs what record_gguf.py does. transformers has no MTP head, so the head is a model of one layer whose input is
replaced.
"""

import json
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import llama_cpp_tools as llama
import torch
from random_models import (
    Config,
    Tensors,
    random_model,
    randomize,
    stored_tensors,
    write_checkpoint,
    write_expected,
    write_json,
)
from record_gguf import SMALL_QWEN4_EXP, TWO_KINDS, changed, write_text_files
from record_models import FOLDER, QWEN3_5, QWEN4_EXP, tokens_without_near_ties
from safetensors.torch import load_file, save_file

DRAFTS = 3


def hidden_states(model: Any, tokens: torch.Tensor, inputs: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
    """What a head continues from, and what the logits are made of. `inputs` take the place of the embeddings."""
    streams = []
    layers = model.model.layers
    hooks = [layers[-1].register_forward_hook(lambda _layer, _inputs, output: streams.append(output[0]))]
    if inputs is not None:
        hooks.append(layers[0].register_forward_pre_hook(lambda _layer, _inputs: (inputs[None],)))
    last = model.model(input_ids=tokens[None], use_cache=False).last_hidden_state[0]
    for hook in hooks:
        hook.remove()
    return streams[0] if hasattr(model.config, "hc_count") else last, last


class Head:
    def __init__(self, model: Any, config: Config) -> None:
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
        self.model = model
        self.layer = random_model(changed(config, "", one_layer), torch.device("cpu"))
        self.width = width = model.config.hidden_size
        streams = getattr(model.config, "hc_count", 1)
        self.tensors: Tensors = {
            "mtp.pre_fc_norm_embedding.weight": torch.empty(width),
            "mtp.pre_fc_norm_hidden.weight": torch.empty(streams * width),
            "mtp.fc.weight": torch.empty(width, 2 * width),
        }
        for name, weight in self.layer.model.named_parameters():
            if not name.startswith("embed_tokens"):
                self.tensors["mtp." + name] = weight
        for name, weight in self.tensors.items():
            randomize(name, weight, model.config)
            weight.copy_(weight.bfloat16())
        self.joined = self.tensors["mtp.fc.weight"]
        if streams > 1:
            halves = self.tensors.pop("mtp.fc.weight").chunk(2, dim=1)
            self.tensors |= dict(zip(("mtp.fc_embedding.weight", "mtp.fc_hidden.weight"), halves, strict=True))

    def norm(self, values: torch.Tensor, kind: str) -> torch.Tensor:
        """Of each stream alone."""
        streams = values.unflatten(-1, (-1, self.width))
        weight = self.tensors[f"mtp.pre_fc_norm_{kind}.weight"].view(-1, self.width)
        return torch.nn.functional.rms_norm(streams, (self.width,), eps=self.model.config.rms_norm_eps) * (1 + weight)

    def drafts(self, hidden: torch.Tensor, following: torch.Tensor) -> list[int]:
        """After the last of `following`, the token that follows each hidden state."""
        for _ in range(DRAFTS):
            embedded = self.norm(self.model.model.embed_tokens(following), "embedding")
            both = torch.cat(torch.broadcast_tensors(embedded, self.norm(hidden, "hidden")), dim=-1)
            carried, last = hidden_states(self.layer, following, (both @ self.joined.T).flatten(-2))
            hidden = torch.cat([hidden, carried[-1:]])
            following = torch.cat([following, self.model.lm_head(last[-1:]).argmax(-1)])
        return following[-DRAFTS:].tolist()


def record(name: str, config: Config, conversions: dict[str, tuple[str, ...]]) -> None:
    folder = FOLDER / f"{name}_mtp"
    shutil.rmtree(folder, ignore_errors=True)
    config["text_config"] |= {"vocab_size": 290, "mtp_num_hidden_layers": 1}
    model = random_model(config, torch.device("cpu"))
    write_checkpoint(model, config, folder, fused_experts=True)
    tokens = tokens_without_near_ties(model)
    write_expected(model, tokens, folder)

    head = Head(model, config)
    tensors = load_file(folder / "model.safetensors")
    for tensor_name, weight in head.tensors.items():
        tensors |= stored_tensors(tensor_name, weight.contiguous(), config, fused_experts=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    hidden = hidden_states(model, tokens)[0]
    expected = json.loads((folder / "expected.json").read_text())
    expected["drafts"] = [head.drafts(hidden[:end], tokens[1 : end + 1]) for end in range(1, len(tokens))]
    write_json(folder / "expected.json", expected)

    with tempfile.TemporaryDirectory() as temporary:
        source = Path(shutil.copytree(folder, Path(temporary) / name))
        write_text_files(source)
        (folder / "gguf").mkdir()
        for file, flags in conversions.items():
            # The converter leaves its flags in its classes, so each conversion has a process of its own.
            arguments = (source, folder / "gguf" / file, "--outtype", "bf16", *flags)
            with ProcessPoolExecutor(1) as process:
                process.submit(llama.convert, *arguments, pre="gpt-2").result()


def main() -> None:
    torch.set_num_threads(1)
    narrow = {"hc_count": 2, "num_attention_heads": 4, "linear_num_value_heads": 8}
    narrow |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts": 4}
    qwen4_exp = changed(QWEN4_EXP, "Qwen4ExpForConditionalGeneration", SMALL_QWEN4_EXP | narrow)
    record("qwen4_exp", qwen4_exp, {"model.gguf": ("--no-mtp",), "mtp-model.gguf": ("--mtp",)})
    untied = {"tie_word_embeddings": False}
    qwen3_5 = changed(QWEN3_5 | untied, "Qwen3_5ForConditionalGeneration", TWO_KINDS | untied)
    record("qwen3_5", qwen3_5, {"model.gguf": ()})


if __name__ == "__main__":
    main()
