#!/usr/bin/env python3
"""Times Volley and llama.cpp's llama-bench on one GGUF file, and prints a Markdown table.

Both prefill a prompt of random tokens, and decode 64 tokens at its end. Speeds are medians. The peer may have several
commands for a measure, and each may hold llama-bench's lists, such as -ub 2048,4096: its best result counts.
Memory is the first GPU's, by nvidia-smi, and includes the CUDA context. It fails if a measure has no ratio.
"""

import argparse
import contextlib
import dataclasses
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

DECODE_TOKENS = 64
SAMPLER = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=200"]
TIMING_FIELDS = ("test_time", "avg_", "stddev_", "samples_")


@dataclasses.dataclass
class Run:
    results: list[Any]
    peak_mib: int | None
    fault: str


@dataclasses.dataclass
class Figure:
    speed: float
    peak_mib: int | None
    setting: str


@contextlib.contextmanager
def memory_samples() -> Iterator[list[int]]:
    """The list is filled when the block ends."""
    samples: list[int] = []
    if shutil.which(SAMPLER[0]) is None:
        yield samples
        return
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(SAMPLER, stdout=log) as sampler:
            try:
                yield samples
            finally:
                sampler.terminate()
        log.seek(0)
        samples += [int(line) for line in log if line.strip().isdigit()]


def execute(command: list[str], deadline: float) -> tuple[bytes, str]:
    """Returns the output, and what went wrong."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=max(0, deadline - time.monotonic()), check=False)
    except subprocess.TimeoutExpired as late:
        return late.stdout or b"", "out of time"
    except OSError as error:
        return b"", str(error)
    if done.returncode == 0:
        return done.stdout, ""
    print(done.stderr.decode(errors="replace"), file=sys.stderr)
    return done.stdout, f"exit {done.returncode}"


def run(command: list[str], deadline: float, cap_mib: int | None) -> Run:
    """Results that came before a failure count. None counts if the run passed the cap."""
    print("$", shlex.join(command), file=sys.stderr)
    with memory_samples() as samples:
        output, fault = execute(command, deadline)
    peak = max(samples, default=None)
    lines = [line for line in output.decode(errors="replace").splitlines() if line[:1] + line[-1:] == "{}"]
    print(*lines, sep="\n", file=sys.stderr)
    if cap_mib is not None and peak is not None and peak > cap_mib:
        return Run([], peak, f"used {peak} MiB, over the cap of {cap_mib}")
    if fault and lines:
        fault += f" after {len(lines)} results, which count"
    return Run([json.loads(line) for line in lines], peak, fault or ("" if lines else "no result"))


def peer_figures(command: str, done: Run) -> Iterator[Figure]:
    for result in done.results:
        varied = [
            f"{field}={value}"
            for field, value in result.items()
            if not field.startswith(TIMING_FIELDS) and any(other[field] != value for other in done.results)
        ]
        setting = f"`{command}`" + (f" with {', '.join(varied)}" if varied else "")
        yield Figure(statistics.median(result["samples_ts"]), done.peak_mib, setting)


def print_row(*cells: object) -> None:
    print("| " + " | ".join("-" if cell is None else str(cell) for cell in cells) + " |")


def print_measure(measure: str, ours: Figure | None, theirs: Figure | None) -> None:
    speeds = [side and f"{side.speed:,.1f}" for side in (ours, theirs)]
    ratio = f"{ours.speed / theirs.speed:.2f}" if ours and theirs else None
    print_row(measure, *speeds, ratio, *(side and side.peak_mib for side in (ours, theirs)), theirs and theirs.setting)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volley", help="the binary")
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--flags", default="", help="further flags of volley bench, as --flags='--chunk 4096'")
    for measure in ("decode", "prefill"):
        text = f"a llama-bench command with its flags, for {measure}; may be repeated"
        parser.add_argument(f"--{measure}", action="append", default=[], metavar="COMMAND", help=text)
    parser.add_argument("--context", type=int, default=8192, help="the prompt and the answer fill it")
    parser.add_argument("--runs", default="5", help="timed runs of each setting")
    parser.add_argument("--cap-mib", type=int, help="a run that uses more device memory is not counted")
    parser.add_argument("--seconds", type=float, default=3600, help="for all runs together")
    options = parser.parse_args()
    if not options.decode and not options.prefill:
        parser.error("give the peer's command with --decode or --prefill")
    return options


def main() -> None:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    prompt = str(options.context - DECODE_TOKENS - 1)  # as in volley bench, whose prefill gives the first token
    shapes = {
        "decode": ["-p", "0", "-n", str(DECODE_TOKENS), "-d", prompt],
        "prefill": ["-p", prompt, "-n", "0", "-d", "0"],
    }

    bench = [options.volley, "bench", "--json", "--model", options.model, "--draft", "0", "--runs", options.runs]
    volley = run([*bench, "--context", str(options.context), *shlex.split(options.flags)], deadline, options.cap_mib)
    faults = [f"Volley: {volley.fault}"] if volley.fault else []
    rows: dict[str, tuple[Figure | None, Figure | None]] = {}
    for measure, shape in shapes.items():
        if not (commands := getattr(options, measure)):
            continue
        figures: list[Figure] = []
        for command in commands:
            common = ["-m", options.model, "-r", options.runs, "-o", "jsonl"]
            done = run([*shlex.split(command), *common, *shape], deadline, options.cap_mib)
            figures += peer_figures(command, done)
            faults += [f"`{command}`: {done.fault}"] if done.fault else []
        ours = (Figure(result[f"{measure}_tokens_per_second"], volley.peak_mib, "") for result in volley.results)
        rows[measure] = next(ours, None), max(figures, key=lambda figure: figure.speed, default=None)

    print(f"A prompt of {prompt} tokens; the median of {options.runs} runs; `volley bench {options.flags}`.\n")
    print_row("Tokens a second", "Volley", "Peer", "Ratio", "Volley's peak, MiB", "Peer's peak, MiB", "Peer's best")
    print("|---|" + "---:|" * 5 + "---|")
    for measure, sides in rows.items():
        print_measure(measure.capitalize(), *sides)
    print()
    for result in volley.results:
        if distinct := result["distinct_experts_64"]:
            hits = result["decode_hit_rate"]
            print(f"- Volley used {distinct:.0f} experts a layer in 64 tokens; {hits:.0%} of its routes were resident.")
    for fault in faults:
        print(f"- {fault}")
    if any(None in sides for sides in rows.values()):
        sys.exit("a measure has no ratio")


if __name__ == "__main__":
    main()
