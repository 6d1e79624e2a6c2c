#!/usr/bin/env python3
"""Measures three things that only a real server shows, and prints Markdown tables. It fails if one misses its bound.

check_serving.py [--check NAME]... [--clients N] [--prompt-tokens N] VOLLEY FLAGS...

clients  The speed of many clients over HTTP, as a share of bench's
pause    A stream's longest pause while a long prompt is read
parking  How fast that prompt returns from RAM and from the store, against its prefill

The flags go to `serve` and `bench`, and must name a checkpoint. Prompts are random tokens.
"""

import argparse
import concurrent.futures
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from check_load import ask, post, random_prompt, serving

LEAST_SHARE_OF_BENCH = 0.9
LONGEST_PAUSE = 0.1
LEAST_GAINS = {"RAM": 10, "The store": 4}
ANSWER_TOKENS = 256


class Setup(NamedTuple):
    volley: str
    flags: list[str]
    clients: int
    prompt_tokens: int

    def serve(self, context: int, sequences: int, *flags: str) -> list[str]:
        return [self.volley, "serve", *self.flags, f"--context={context}", f"--max-sequences={sequences}", *flags]


def check_clients(setup: Setup) -> bool:
    context = 2 * ANSWER_TOKENS
    sizes = [f"--context={context}", f"--sequences={setup.clients}", "--runs=1", "--temperature=0"]
    command = [setup.volley, "bench", "--json", *setup.flags, *sizes]
    bench = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["decode_tokens_per_second"]
    # The answers are centred on the tokens that bench decodes.
    prompts = [random_prompt(context - 32 - ANSWER_TOKENS // 2) for _ in range(setup.clients)]
    with (
        serving(setup.serve(2 * context, setup.clients, "--draft=0")) as url,
        concurrent.futures.ThreadPoolExecutor(setup.clients) as pool,
    ):
        # The first round puts the prompts into the prefix cache, so that their prefill delays no answer of the second.
        for answer in 1, ANSWER_TOKENS:
            timings = list(pool.map(ask, itertools.repeat(url), prompts, itertools.repeat(answer)))
    served = setup.clients * (ANSWER_TOKENS - 1) / statistics.fmean(timing.answering for timing in timings)
    print("| Clients | bench, tok/s | Over HTTP | Share |\n|--:|--:|--:|--:|")
    print(f"| {setup.clients} | {bench:,.0f} | {served:,.0f} | {served / bench:.0%} |")
    return bool(served >= LEAST_SHARE_OF_BENCH * bench)


def check_pause(setup: Setup) -> bool:
    with serving(setup.serve(setup.prompt_tokens + 64, 2)) as url, concurrent.futures.ThreadPoolExecutor(1) as pool:
        alone = ask(url, random_prompt(setup.prompt_tokens), 1).waiting
        stream = {"prompt": random_prompt(100), "max_tokens": setup.prompt_tokens // 2, "ignore_eos": True}
        with post(url, stream | {"stream": True}) as response:
            arrivals = (time.monotonic() for line in response if line.startswith(b"data:"))
            times = [next(arrivals)]
            long_prompt = pool.submit(ask, url, random_prompt(setup.prompt_tokens), 1)
            while not long_prompt.done():
                times.append(next(arrivals))
    pause = max(later - earlier for earlier, later in itertools.pairwise(times))
    print("| Prompt | Alone, s | Beside a stream, s | The stream's longest pause, ms |\n|--:|--:|--:|--:|")
    print(f"| {setup.prompt_tokens:,} | {alone:.2f} | {long_prompt.result().waiting:.2f} | {1000 * pause:.0f} |")
    return pause < LONGEST_PAUSE


class Turn(NamedTuple):
    seconds: float
    cached: int
    logprobs: Any


def take_turn(url: str, prompt: list[int]) -> Turn:
    began = time.monotonic()
    with post(url, {"prompt": prompt, "max_tokens": 1, "logprobs": 5}) as response:
        reply = json.load(response)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Turn(time.monotonic() - began, cached, reply["choices"][0]["logprobs"]["top_logprobs"])


def check_parking(setup: Setup) -> bool:
    prompt = random_prompt(setup.prompt_tokens)
    follow_up = prompt + random_prompt(8)
    with tempfile.TemporaryDirectory() as store:
        # The device has room for one such conversation, so the next one sends it to RAM.
        command = setup.serve(setup.prompt_tokens + 64, 1, f"--prefix-store={store}")
        with serving(command) as url:
            turns = {"Prefill": take_turn(url, prompt), "The device": take_turn(url, follow_up)}
            take_turn(url, random_prompt(setup.prompt_tokens))
            turns["RAM"] = take_turn(url, follow_up)
        with serving(command) as url:
            turns["The store"] = take_turn(url, follow_up)
    print("| From | Cached tokens | First token, ms | Times faster | Log probabilities |\n|---|--:|--:|--:|---|")
    passed = True
    for source, turn in turns.items():
        gain = turns["Prefill"].seconds / turn.seconds
        same = turn.logprobs == turns["The device"].logprobs
        verdict = ("the device's" if same else "others") if source in LEAST_GAINS else ""
        print(f"| {source} | {turn.cached:,} | {1000 * turn.seconds:,.0f} | {gain:.1f} | {verdict} |")
        passed &= source not in LEAST_GAINS or (same and gain >= LEAST_GAINS[source])
    return passed


CHECKS: dict[str, Callable[[Setup], bool]] = {"clients": check_clients, "pause": check_pause, "parking": check_parking}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="append", choices=CHECKS, help="default: all")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=32768)
    parser.add_argument("volley", help="the binary")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    setup = Setup(options.volley, options.flags, options.clients, options.prompt_tokens)
    missed = []
    for name in options.check or CHECKS:
        if not CHECKS[name](setup):
            missed.append(name)
        print(flush=True)
    if missed:
        sys.exit(f"out of bounds: {', '.join(missed)}")


if __name__ == "__main__":
    main()
