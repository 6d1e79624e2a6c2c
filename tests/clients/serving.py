"""Starts `volley serve` on a free port of the loopback address."""

import contextlib
import http.client
import json
import pathlib
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[2]
PATIENCE = 300

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Weather forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}


@dataclass
class Server:
    port: int
    log: pathlib.Path
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def send(self, path: str, body: Any = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        return connection

    def status(self) -> Any:
        with contextlib.closing(self.send("/status")) as connection:
            return json.load(connection.getresponse())

    def wait_until_idle(self) -> None:
        deadline = time.monotonic() + 30
        while (status := self.status())["requests"]["running"] + status["requests"]["waiting"] > 0:
            assert time.monotonic() < deadline, f"work goes on for clients that have left: {status}"
            time.sleep(0.05)
        assert status["kv_pages"]["running"] == 0, f"pages belong to no request: {status}"


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as file:
        log = pathlib.Path(file.name)
        process = subprocess.Popen([ROOT / "build/bin/volley", "serve", "--port", "0", *flags], stderr=file)
        try:
            deadline = time.monotonic() + PATIENCE
            while not (ready := re.search(r"serving .* at http://127\.0\.0\.1:(\d+)\n", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield Server(int(ready[1]), log, process.pid)
            process.terminate()
            assert process.wait(PATIENCE) == 0, log.read_text()[-2000:]
        finally:
            process.kill()
            process.wait()
