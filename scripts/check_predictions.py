#!/usr/bin/env python3
"""Calibrates the planner on this host's first GPU, then holds its predictions to settings that it was not fitted on.

It needs 80 GB of GPU memory and a minute or two. The tables are those of docs/planning.md, and the device file that it
prints replaces the one in configs/devices. It fails if a figure is out of bounds.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

MIB = 1 << 20
DECODE_BOUND = 0.05
PREFILL_BOUND = 0.15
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


def bench(volley: str, *flags: str) -> Any:
    done = subprocess.run([volley, "bench", "--json", *flags], capture_output=True, text=True, timeout=600, check=False)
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
    options = parser.parse_args()

    faults, results = [], {}
    with tempfile.TemporaryDirectory() as folder:
        device_file = pathlib.Path(folder) / "device.toml"
        calibrate(options.volley, device_file)
        print_head("Not fitted on", "Token, ms", "Predicted", "Error", "Prefill, µs a token", "Predicted", "Error")
        common = ["--synthetic", "--draft", "0", "--runs", options.runs, "--device-file", str(device_file)]
        for flags in SETTINGS:
            results[flags] = bench(options.volley, *common, "--tp", "1", "--pp", "1", *flags.split())
            faults += check_speed(flags, results[flags])
    print_head("Outside the arena, MiB", "Reserve", "Used", "Spare", "Moved once ready")
    for flags, result in results.items():
        faults += check_memory(flags, result["outside_arena"])
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
