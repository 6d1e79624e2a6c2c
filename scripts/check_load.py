#!/usr/bin/env python3
"""Compares what `volley plan --users` predicts with a real server under that load, and prints a Markdown table.

check_load.py [--workload USERS,PROMPT,ANSWER]... VOLLEY FLAGS...

The flags go to both `plan` and `serve`. Prompts are random tokens, so leave drafts off with --draft 0.
"""

import argparse
import concurrent.futures
import contextlib
import json
import math
import random
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

PATIENCE = 600
LEAST_REQUESTS = 6
# Making one may load the host's certificates, which would count as the server's time.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Workload(NamedTuple):
    users: int
    prompt: int
    answer: int


class Timing(NamedTuple):
    waiting: float
    answering: float


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """Gives the server's URL."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            for line in server.stderr or ():
                log += line
                if found := re.search(r"serving .* at (http://\S+)", line):
                    yield found[1]
                    return
            raise SystemExit(log)
        finally:
            server.terminate()
            server.communicate()


def random_prompt(length: int) -> list[int]:
    return random.choices(range(100), k=length)


def post(url: str, body: dict[str, Any]) -> Any:
    """Asks for a greedy completion."""
    request = urllib.request.Request(
        url + "/v1/completions", json.dumps(body | {"temperature": 0}).encode(), {"Content-Type": "application/json"}
    )
    return OPENER.open(request, timeout=PATIENCE)


def ask(url: str, prompt: list[int], answer: int) -> Timing:
    began = time.monotonic()
    with post(url, {"prompt": prompt, "max_tokens": answer, "ignore_eos": True, "stream": True}) as response:
        arrivals = [time.monotonic() for line in response if line.startswith(b"data:")]
    return Timing(arrivals[0] - began, arrivals[-1] - arrivals[0])


def play(url: str, load: Workload) -> list[Timing]:
    """As the planner's users do: they start out of step, and all go on until each has been measured."""
    rounds = max(LEAST_REQUESTS // load.users, 2)
    timings: list[Timing] = []

    def user(index: int) -> None:
        ask(url, random_prompt(1), math.ceil(load.answer * (index + 1) / load.users))
        for _ in range(rounds):
            timings.append(ask(url, random_prompt(load.prompt), load.answer))
        while len(timings) < load.users * rounds:
            ask(url, random_prompt(load.prompt), load.answer)

    with concurrent.futures.ThreadPoolExecutor(load.users) as pool:
        list(pool.map(user, range(load.users)))
    return timings


def cells(predicted: float, measured: float) -> str:
    return f"{measured:.3g} | {predicted:.3g} | {predicted / measured - 1:+.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", type=lambda text: Workload(*map(int, text.split(","))))
    parser.add_argument("volley", help="the binary")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    usual = [Workload(1, 500, 100), Workload(4, 500, 100), Workload(8, 100, 100), Workload(16, 300, 60)]
    print("| Users | Prompt | Answer | tok/s each | Predicted | Error | First token, s | Predicted | Error |")
    print("|--:" * 9 + "|")
    for load in options.workload or usual:
        flags = [*options.flags, "--max-sequences", str(load.users)]
        asked = f"--users {load.users} --prompt-tokens {load.prompt} --answer-tokens {load.answer} --json".split()
        plan = subprocess.run([options.volley, "plan", *flags, *asked], check=True, stdout=subprocess.PIPE)
        predicted = json.loads(plan.stdout)["predicted"]["load"]
        with serving([options.volley, "serve", *flags]) as url:
            timings = play(url, load)
        speed = (load.answer - 1) / statistics.fmean(timing.answering for timing in timings)
        wait = statistics.fmean(timing.waiting for timing in timings)
        print(
            f"| {load.users} | {load.prompt} | {load.answer} | {cells(predicted['tokens_per_second_per_user'], speed)}"
            f" | {cells(predicted['first_token_seconds'], wait)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
