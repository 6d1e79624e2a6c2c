#!/usr/bin/env python3
"""Times the pause in a stream whose last rank is killed, then frozen: time_recovery.py SERVE_FLAGS...

It prints one JSON object of seconds from each fault. The context must hold 4,096 tokens.
"""

import contextlib
import json
import os
import signal
import sys
import time

from serving import PATIENCE, Server, serving

REQUEST = {"prompt": "a " * 1000, "max_tokens": 2000, "ignore_eos": True, "stream": True}


def wait_for_health(server: Server, wanted: int) -> None:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.closing(server.send("/health")) as connection:
            if connection.getresponse().status == wanted:
                return
        time.sleep(0.02)
    raise TimeoutError(f"/health did not become {wanted}")


def time_fault(server: Server, fault: signal.Signals) -> dict[str, float]:
    victim = server.status()["ranks"][-1]["pid"]
    with contextlib.closing(server.send("/v1/completions", REQUEST)) as connection:
        events = (line for line in connection.getresponse() if line.startswith(b"data:"))
        next(events)
        os.kill(victim, fault)
        began = time.monotonic()
        wait_for_health(server, 503)
        detected = time.monotonic() - began
        wait_for_health(server, 200)
        ready = time.monotonic() - began
        # Events from before the fault may still wait in the socket, so the new job's counter tells.
        while server.status()["tokens"]["generated"] == 0:
            assert time.monotonic() - began < PATIENCE, "the stream did not go on"
            time.sleep(0.02)
        resumed = time.monotonic() - began
        *_, last, _ = events
        assert json.loads(last.removeprefix(b"data:"))["choices"][0]["finish_reason"] == "length", last
    return {"detected": round(detected, 2), "ready": round(ready, 2), "next_token": round(resumed, 2)}


def main() -> None:
    with serving(*sys.argv[1:]) as server:
        print(json.dumps({"killed": time_fault(server, signal.SIGKILL), "frozen": time_fault(server, signal.SIGSTOP)}))


if __name__ == "__main__":
    main()
