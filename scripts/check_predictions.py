#!/usr/bin/env python3
"""Calibrates the planner on this host's first GPU, then holds its predictions to settings that it was not fitted on.

With --seed the settings are drawn at random. Run it in the repository's root.
It needs 80 GB of GPU memory and a few minutes. The tables are those of
docs/planning.md, and the device file that it prints replaces the one in configs/devices.
It fails if a figure is out of bounds.
"""

import argparse
import json
import pathlib
import random
import statistics
import subprocess
import sys
import tempfile
from typing import Any

MIB = 1 << 20
DECODE_BOUND = 0.05
PREFILL_BOUND = 0.15
DRAWS = 20
MEDIAN_BOUND = 0.04
WORST_BOUND = 0.15
MOVEMENT_BOUND = 16 * MIB
SPARE_BOUND = 256 * MIB

SETTINGS = [
    "--experts awq --trunk int8 --context 2048 --chunk 512",
    "--experts awq --trunk int8 --context 8192",
    "--experts awq --trunk int8 --context 32768 --chunk 2048",
    "--experts awq --context 8192",
    "--experts awq --hc int8 --context 4096 --chunk 512",
    "--experts awq --trunk int8 --trunk-group 0 --context 4096 --chunk 1024",
    "--experts q2_0 --trunk int8 --context 4096",
    "--experts nvfp4 --trunk int8 --context 4096",
    "--experts q4_k --trunk int8 --context 4096",
    "--experts q4_k --dense q8_0 --context 4096",
    "--experts awq --trunk int8 --context 8192 --shard 4",
    "--experts awq --context 8192 --shard 4",
    "--experts fp8 --context 4096 --chunk 512 --shard 4",
]

# Each family with whether it has experts, and an MTP head.
FAMILIES = {
    "llama-3.1-8b": (False, False),
    "qwen2.5-7b": (False, False),
    "qwen3.5-27b": (False, True),
    "qwen3-30b-a3b": (True, False),
    "qwen3.5-35b-a3b": (True, True),
    "qwen3-next-80b-a3b": (True, False),
}


def draw_setting(draws: random.Random) -> str:
    """Half are of the built-in shape, and a fifth of those have too little memory for their experts."""
    family = draws.choice(list(FAMILIES)) if draws.random() < 0.5 else None
    has_experts, has_head = FAMILIES[family] if family else (True, True)
    sequences = draws.choice([1, 1, 1, 2, 3, 4, 6, 8, 12, 16, 20, 32, 48, 64])
    context = draws.choice([size for size in (100, 130, 250, 600, 2113, 8192, 32768) if size * sequences <= 40_000])
    flags = [f"--model configs/models/{family}.json"] if family else []
    cached = not family and draws.random() < 0.2
    if has_experts:
        small = cached or (not family and sequences > 8)
        flags.append("--experts " + draws.choice(["q2_0", "iq3_xxs"] if small else ["awq", "nvfp4", "q4_k", "iq3_s"]))
    flags.append(draws.choice(["--trunk int8", "--dense q8_0", "--dense q6_k", "--dense q4_k"]))
    flags.append(f"--context {context} --sequences {sequences} --draft {draws.choice([0, 0, 1, 3]) if has_head else 0}")
    return " ".join([*flags, "--device-memory 24GiB --locality prose"] if cached else flags)


def bench(volley: str, *flags: str) -> Any:
    command = [volley, "bench", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode != 0:
        sys.exit(f"volley bench {' '.join(flags)}: exit {done.returncode}\n{done.stderr}")
    return json.loads(done.stdout)


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_head(*names: str) -> None:
    print()
    print_row(*names)
    print("|---|" + "---:|" * (len(names) - 1))


def compare(measured: float, predicted: float) -> list[str]:
    return [f"{measured:.4g}", f"{predicted:.4g}", f"{predicted / measured - 1:+.1%}"]


def calibrate(volley: str, device_file: pathlib.Path) -> None:
    result = bench(volley, "--device", "cuda", "--calibrate", str(device_file))
    print(device_file.read_text())
    print_head("Fitted on", "Token, ms", "Fit", "Error", "Prefill, s", "Fit", "Error")
    for run in result["settings"]:
        decode = compare(1e3 * run["decode_seconds"], 1e3 * run["fitted_decode_seconds"])
        print_row(run["name"], *decode, *compare(run["prefill_seconds"], run["fitted_prefill_seconds"]))


def check_speed(flags: str, result: Any) -> list[str]:
    cells, faults = [], []
    for phase, unit, bound in (("decode", 1e3, DECODE_BOUND), ("prefill", 1e6, PREFILL_BOUND)):
        measured, predicted = (unit / of[f"{phase}_tokens_per_second"] for of in (result, result["predicted"]))
        cells += compare(measured, predicted)
        if abs(predicted / measured - 1) > bound:
            faults.append(f"{flags}: the predicted {phase} time is off by more than {bound:.0%}")
    print_row(f"`{flags}`", *cells)
    return faults


def check_drawn(results: dict[str, Any]) -> list[str]:
    print_head("Drawn", "A round, ms", "Predicted", "Error", "Prefill, µs a token", "Predicted", "Error")
    errors: dict[str, list[float]] = {"round": [], "prefill": []}
    for flags, result in results.items():
        both = result, result["predicted"]["run"]
        times = {"round": [of["round_milliseconds"] for of in both]}
        times["prefill"] = [1e6 / of["prefill_tokens_per_second"] for of in both]
        print_row(f"`{flags}`", *(cell for pair in times.values() for cell in compare(*pair)))
        for name, (measured, predicted) in times.items():
            errors[name].append(abs(predicted / measured - 1))
    faults = []
    for name, own in errors.items():
        line = f"The error of a {name} is {statistics.median(own):.1%} at the median and {max(own):.1%} at worst."
        print("\n" + line)
        if statistics.median(own) > MEDIAN_BOUND or max(own) > WORST_BOUND:
            faults.append(line)
    return faults


def check_memory(flags: str, memory: Any) -> list[str]:
    reserve = memory["listed_context_bytes"] + memory["reserve_bytes"]
    used = memory["context_bytes"] + max(memory["used_when_ready"], memory["used_at_end"])
    moved = abs(memory["used_at_end"] - memory["used_when_ready"])
    print_row(f"`{flags}`", *(f"{size / MIB:.0f}" for size in (reserve, used, reserve - used, moved)))
    faults = [] if 0 <= reserve - used <= SPARE_BOUND else [f"{flags}: the reserve is too small or too large"]
    return faults + ([] if moved < MOVEMENT_BOUND else [f"{flags}: free memory moved after the rank was ready"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volley", help="the binary")
    parser.add_argument("--runs", default="1", help="timed runs of each setting")
    parser.add_argument("--seed", type=int, help=f"draws {DRAWS} settings, in place of the fixed ones")
    options = parser.parse_args()

    faults, results = [], {}
    with tempfile.TemporaryDirectory() as folder:
        device_file = pathlib.Path(folder) / "device.toml"
        calibrate(options.volley, device_file)
        common = ["--synthetic", "--runs", options.runs, "--device-file", str(device_file), "--tp", "1", "--pp", "1"]
        if options.seed is None:
            print_head("Not fitted on", "Token, ms", "Predicted", "Error", "Prefill, µs a token", "Predicted", "Error")
            for flags in SETTINGS:
                results[flags] = bench(options.volley, *common, "--draft", "0", *flags.split())
                faults += check_speed(flags, results[flags])
        else:
            draws = random.Random(options.seed)
            while len(results) < DRAWS:
                flags = draw_setting(draws)
                results[flags] = bench(options.volley, *common, *flags.split())
            faults += check_drawn(results)
    print_head("Outside the arena, MiB", "Reserve", "Used", "Spare", "Moved once ready")
    for flags, result in results.items():
        faults += check_memory(flags, result["outside_arena"])
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
