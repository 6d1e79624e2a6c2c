#!/usr/bin/env python3
"""Times the vision tower at its published size on a 1920 x 1080 screenshot, in Volley and in transformers.

Both have random weights, start from pixels on the host and use the first GPU. It needs PyTorch and transformers.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5VisionConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

TEXT_MODEL = Path(__file__).resolve().parents[1] / "configs/models/qwen3.5-27b.json"
RUNS = 7
GRID = (1, 68, 120)  # frames, and patches down and across


def time_volley(volley: str, tower: dict[str, int]) -> float:
    shape = json.loads(TEXT_MODEL.read_text())
    shape["text_config"]["num_hidden_layers"] = 4
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump(shape | {"vision_config": tower}, config)
        config.flush()
        flags = ["--synthetic", "--model", config.name, "--vision", "on", "--runs", str(RUNS), "--context", "4096"]
        output = subprocess.run([volley, "bench", "--json", *flags], check=True, stdout=subprocess.PIPE).stdout
    return float(json.loads(output)["image_milliseconds"])


def time_transformers(sizes: dict[str, int]) -> float:
    tower = Qwen3_5VisionConfig(**sizes, attn_implementation="sdpa")
    with torch.device("cuda"):
        model = Qwen3_5VisionModel(tower).to(torch.bfloat16).eval()
    pixels = torch.randn(GRID[1] * GRID[2], tower.in_channels * tower.temporal_patch_size * tower.patch_size**2)
    seconds = []
    with torch.inference_mode():
        for _ in range(1 + RUNS):
            began = time.monotonic()
            model(pixels.cuda().bfloat16(), grid_thw=torch.tensor([GRID], device="cuda"))
            torch.cuda.synchronize()
            seconds.append(time.monotonic() - began)
    return 1000 * statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volley", help="the binary")
    tower = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304, "out_hidden_size": 5120}
    own, peer = time_volley(parser.parse_args().volley, tower), time_transformers(tower)
    print(f"{torch.cuda.get_device_name()}: Volley {own:.1f} ms, transformers {peer:.1f} ms, ratio {own / peer:.2f}")


if __name__ == "__main__":
    main()
