#!/usr/bin/env python3
"""Times a matrix of settings with generated weights, and writes the tables of docs/performance.md.

benchmark.py list [--group NAME]... [--match REGEX]
benchmark.py run VOLLEY [--out RESULTS] [--label NAME] [--group NAME]... [--match REGEX] [-- FLAGS...]
benchmark.py show RESULTS...
benchmark.py docs RESULTS... [--page FILE]

The flags after -- go to every row, in place of its own of the same names.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from check_load import PATIENCE, ask, random_prompt, serving

ROOT = Path(__file__).resolve().parents[1]
VERSION = 1
DOES_NOT_FIT = 3

# The last token's context is just past the indexer's budget of 2048, so every step selects its blocks.
COMMON = "--draft 0 --context 2113 --runs 3"
AWQ = "--experts awq --trunk int8"
GGUF = "--experts q4_k --dense q8_0"
SMALL = "--experts q2_0 --dense q8_0"
PUBLISHED_MIX = "iq3_s:13,iq3_xxs:5,iq3_xxs/q2_0,iq2_s/q2_0:10,iq2_xs/q2_0:10,iq2_xxs/q2_0:9"
LLAMA = "--model configs/models/llama-3.1-8b.json"

MATRIX = {
    "formats": [
        AWQ,
        "--experts awq",
        "--experts nvfp4",
        "--experts nvfp4 --trunk int8",
        "--experts q2_0 --trunk int8",
        "--experts iq3_s --trunk int8",
        GGUF,
        "--experts iq3_xxs --dense q6_k",
        "--experts q2_0 --dense q4_k",
        "--experts q2_0 --trunk int8 --shard 4 --profile",
    ],
    "low_bit": [
        *(f"--experts {name} --dense q6_k" for name in ("q4_k", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s", "mxfp4")),
        f"--experts {PUBLISHED_MIX} --dense q6_k:5,q5_k --shard 2",
    ],
    "batches": [
        AWQ,
        *(f"{AWQ} --sequences {count}" for count in (2, 4)),
        *(f"{AWQ} --sequences {count} --runs 1" for count in (8, 16)),
        *(f"{SMALL} --context 600 --sequences {count} --runs 1" for count in (17, 32, 64)),
    ],
    "drafts": [
        AWQ,
        f"{AWQ} --draft 1 --locality prose",
        f"{AWQ} --draft 4 --locality prose",
        f"{AWQ} --draft 4",
        GGUF,
        f"{GGUF} --draft 4 --locality prose",
        f"{AWQ} --shard 4",
        f"{AWQ} --shard 4 --draft 4 --locality prose",
    ],
    "contexts": [*(f"{AWQ} --context {size}" for size in (130, 577, 8192)), f"{AWQ} --context 131072 --runs 1"],
    "families": [
        f"{LLAMA} --dense q4_k",
        f"{LLAMA} --dense q6_k --sequences 5",
        "--model configs/models/qwen2.5-7b.json --dense q8_0",
        "--model configs/models/qwen3.5-27b.json --dense q4_k",
        "--model configs/models/qwen3-30b-a3b.json --experts q4_k --dense q4_k",
        f"--model configs/models/qwen3.5-35b-a3b.json {GGUF}",
        f"--model configs/models/qwen3-next-80b-a3b.json {AWQ}",
    ],
    "sampling": [
        AWQ,
        f"{AWQ} --temperature 0",
        f"{AWQ} --top-k 0 --top-p 0.95",
        f"{AWQ} --top-k 0 --top-p 1 --min-p 0.05",
        f"{AWQ} --repetition-penalty 1.1 --presence-penalty 1.5",
        f"{AWQ} --top-logprobs 20",
    ],
    # A server needs a checkpoint, and this one is quick to write. Its short steps show the server's own time best.
    "serve": [f"{LLAMA} --dense q4_k --context 600 --sequences {count}" for count in (1, 16)],
    "profile": [f"{AWQ} --profile", f"{AWQ} --shard 4 --profile"],
}

# These make the weights. With the next, they are what a row shares with the plain token that it is compared with.
WEIGHT_FLAGS = ("--model", "--experts", "--dense")
PLAIN_FLAGS = (*WEIGHT_FLAGS, "--trunk", "--context", "--shard")

Flags = dict[str, list[str]]
Result = dict[str, Any]


@dataclasses.dataclass
class Row:
    group: str
    flags: str
    label: str = ""  # of the build or the machine
    extra: str = ""  # the flags that were given for every row
    volley: str = ""
    seconds: float = 0
    result: Result = dataclasses.field(default_factory=dict)  # of bench --json
    error: str = ""

    def key(self) -> tuple[str, str, str]:
        return self.label, self.group, self.flags


class RowError(Exception):
    def __init__(self, log: str, status: int = 1) -> None:
        super().__init__(log.strip().rpartition("\n")[2] or f"status {status}")
        self.status = status


def parse_flags(*texts: str) -> Flags:
    """A later flag replaces an earlier one of its name."""
    flags: Flags = {}
    values: list[str] = []
    for word in shlex.split(" ".join(texts)):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flags[name] = values = [value] if equals else []
        else:
            values.append(str(ROOT / word) if word.startswith("configs/") else word)
    return flags


def words(flags: Flags, *, only: Iterable[str] | None = None, without: Iterable[str] = ()) -> list[str]:
    names = set(flags if only is None else only) - set(without)
    return [word for name, values in flags.items() if name in names for word in (name, *values)]


def output_of(*command: str) -> str:
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired as error:
        raise RowError(f"no result after {PATIENCE} s") from error
    if ended.returncode != 0:
        raise RowError(ended.stderr, ended.returncode)
    return ended.stdout


class Timer:
    def __init__(self, volley: str, scratch: Path) -> None:
        self.volley = volley
        self.scratch = scratch
        self.results: dict[tuple[str, ...], Result] = {}
        self.checkpoints: dict[tuple[str, ...], str] = {}

    def bench(self, *flags: str) -> Result:
        """Groups share their plain rows, which are timed once."""
        if flags not in self.results:
            self.results[flags] = json.loads(output_of(self.volley, "bench", "--json", *flags))
        return self.results[flags]

    def checkpoint(self, *flags: str) -> str:
        if flags not in self.checkpoints:
            path = str(self.scratch / f"model-{len(self.checkpoints)}")
            output_of(self.volley, "synth", "--out", path, *flags)
            self.checkpoints[flags] = path
        return self.checkpoints[flags]

    def serve(self, flags: Flags) -> Result:
        """The result of bench on a checkpoint, with the speed that as many clients get from a server."""
        model = ["--model", self.checkpoint(*words(flags, only=WEIGHT_FLAGS))]
        result = self.bench(*model, "--temperature", "0", *words(flags, without=WEIGHT_FLAGS))
        users = result["sequences"]
        # The answers are centred on the 64 tokens that bench decodes.
        answer = min(256, result["prompt_tokens"] + 32)
        prompts = [random_prompt(result["prompt_tokens"] + 32 - answer // 2) for _ in range(users)]
        shared = words(flags, without=(*WEIGHT_FLAGS, "--context", "--sequences", "--runs"))
        sizes = ["--context", str(len(prompts[0]) + 2 * answer), "--max-sequences", str(users)]
        try:
            with (
                serving([self.volley, "serve", *model, *shared, *sizes]) as url,
                concurrent.futures.ThreadPoolExecutor(users) as pool,
            ):
                # The first run puts the prompts into the prefix cache, so that their prefill delays no later answer.
                runs = [
                    statistics.fmean(pool.map(lambda prompt: ask(url, prompt, answer).answering, prompts))
                    for _ in range(1 + result["runs"])
                ]
        except (SystemExit, OSError) as error:
            raise RowError(str(error)) from error
        return result | {"served_tokens_per_second": users * (answer - 1) / statistics.median(runs[1:])}

    def time(self, row: Row) -> Result:
        flags = parse_flags(COMMON, row.flags, row.extra)
        return self.serve(flags) if row.group == "serve" else self.bench("--synthetic", *words(flags))


def load(paths: Iterable[Path]) -> list[Row]:
    """A row of a later file replaces the same one of an earlier file."""
    rows: dict[tuple[str, str, str], Row] = {}
    for path in paths:
        try:
            saved = json.loads(path.read_text())
            if saved["version"] != VERSION:
                sys.exit(f"{path} has version {saved['version']}, and this script reads version {VERSION}")
            rows |= {row.key(): row for row in (Row(**fields) for fields in saved["rows"])}
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"{path} holds no results of this script: {error}")
    return list(rows.values())


def save(path: Path, rows: Iterable[Row]) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps({"version": VERSION, "rows": [dataclasses.asdict(row) for row in rows]}, indent=1))
    partial.replace(path)


def speed(result: Result) -> float:
    return float(result.get("served_tokens_per_second") or result["decode_tokens_per_second"])


def floor_share(result: Result) -> float:
    return speed(result) / float(result["floor_tokens_per_second"])


def plain_tokens(row: Row, rows: Iterable[Row]) -> str:
    """A round's time, in those of one row with the same weights and context."""
    plain = words(parse_flags(row.flags), only=PLAIN_FLAGS)
    for other in rows:
        alike = (other.label, other.group, other.extra) == (row.label, row.group, row.extra)
        if alike and other is not row and other.result and words(parse_flags(other.flags)) == plain:
            return f"{row.result['round_milliseconds'] / other.result['round_milliseconds']:.2f}"
    return ""


def markdown(heading: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Columns that are empty throughout are left out."""
    columns = [column for column in zip(heading, *lines, strict=True) if any(column[1:])]
    text = ["| " + " | ".join(cells) + " |" for cells in zip(*columns, strict=True)]
    return "\n".join([*text[:1], "|---" + "|--:" * (len(columns) - 1) + "|", *text[1:]])


def speed_table(rows: Sequence[Row]) -> str:
    def figure(field: str, form: str) -> Callable[[Row], str]:
        return lambda row: format(row.result[field], form) if row.result.get(field) else ""

    def unless(absent: Callable[[Result], bool], cell: Callable[[Row], str]) -> Callable[[Row], str]:
        return lambda row: "" if absent(row.result) else cell(row)

    columns: dict[str, Callable[[Row], str]] = {
        "Flags": lambda row: f"`{row.flags}`",
        # Generated drafts are hardly ever accepted, so only the time of their round means anything.
        "Decode": unless(lambda result: result["draft"]["proposed"], figure("decode_tokens_per_second", ",.0f")),
        "Over HTTP": figure("served_tokens_per_second", ",.0f"),
        "A round, ms": figure("round_milliseconds", ".2f"),
        "In plain tokens": lambda row: plain_tokens(row, rows),
        "Share of the bandwidth floor": lambda row: f"{floor_share(row.result):.0%}",
        "Hit rate": unless(lambda result: result["decode_hit_rate"] == 1, figure("decode_hit_rate", ".0%")),
        "Prefill": figure("prefill_tokens_per_second", ",.0f"),
    }
    return markdown(list(columns), [[cell(row) for cell in columns.values()] for row in rows])


def profile_table(row: Row) -> str:
    lines = []
    for each in sorted(row.result["profile"], key=lambda each: -each["seconds"]):
        reads = each["bytes"] > 0 and each["seconds"] > 0
        lines.append(
            [
                each["class"].replace("_", " ").capitalize(),
                str(each["launches"]),
                f"{each['bytes'] / 1e6:,.0f}",
                f"{each['seconds'] * 1e6:,.0f}",
                f"{each['bytes'] / each['seconds'] / 1e9:,.0f}" if reads else "",
            ]
        )
    return markdown([f"`{row.flags}`", "Launches", "MB", "µs", "GB/s"], lines)


def show(rows: Sequence[Row]) -> None:
    timed = sorted((row for row in rows if row.result), key=lambda row: floor_share(row.result))
    print("floor     tok/s  round, ms  in plain  row")
    for row in [*timed, *(row for row in rows if row.error)]:
        name = " ".join(filter(None, row.key()))
        if row.error:
            print(f"{'failed':<36} {name}: {row.error}")
        else:
            figures = f"{speed(row.result):9,.1f} {row.result['round_milliseconds']:10.2f} {plain_tokens(row, rows):>9}"
            print(f"{floor_share(row.result):5.0%} {figures}  {name}")
    for row in timed:
        if row.result["profile"]:
            print(f"\n{profile_table(row)}")


def write_docs(page: Path, rows: Sequence[Row]) -> None:
    def replace(marked: re.Match[str]) -> str:
        group, label = marked["group"], marked["label"] or ""
        if group not in MATRIX:
            sys.exit(f"{page} marks a table of '{group}', and the groups are {', '.join(MATRIX)}")
        timed = {row.flags: row for row in rows if (row.group, row.label) == (group, label) and row.result}
        own = [timed[flags] for flags in MATRIX[group] if flags in timed]
        if len(own) < len(MATRIX[group]):
            print(f"{marked['start']} has results for {len(own)} of {len(MATRIX[group])} rows", file=sys.stderr)
        if not own:
            return marked[0]
        sources = sorted({row.result["device"] + (f", with `{row.extra}`" if row.extra else "") for row in own})
        tables = map(profile_table, own) if group == "profile" else [speed_table(own)]
        return "\n\n".join([marked["start"], *tables, f"Measured on {' and on '.join(sources)}.", marked["end"]])

    start = r"(?P<start><!-- benchmark: (?P<group>\S+)(?: (?P<label>\S+))? -->)"
    text = page.read_text()
    written, count = re.subn(start + r"(?:(?!<!-- benchmark:).)*?(?P<end><!-- end -->)", replace, text, flags=re.DOTALL)
    if count == 0 or count != text.count("<!-- benchmark:"):
        sys.exit(f"{page} needs each table between <!-- benchmark: GROUP [LABEL] --> and <!-- end -->")
    page.write_text(written)


def selected(options: argparse.Namespace) -> list[Row]:
    groups = dict.fromkeys(options.group or MATRIX)
    rows = [Row(group, flags) for group in groups for flags in MATRIX[group] if re.search(options.match, flags)]
    return rows or sys.exit(f"no row matches '{options.match.pattern}'")


def run(options: argparse.Namespace, extra: str) -> int:
    rows = selected(options)
    saved = {row.key(): row for row in load([options.out])} if options.out and options.out.exists() else {}
    version = output_of(options.volley, "--version").strip()
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        timer = Timer(options.volley, Path(scratch))
        for index, row in enumerate(rows, 1):
            row.label, row.extra, row.volley = options.label, extra, version
            began = time.monotonic()
            try:
                row.result = timer.time(row)
            except RowError as error:
                row.error = str(error)
                failed |= error.status != DOES_NOT_FIT
            row.seconds = time.monotonic() - began
            outcome = row.error or f"{floor_share(row.result):.0%}"
            print(f"[{index}/{len(rows)}, {row.seconds:.0f} s] {row.flags}: {outcome}", file=sys.stderr, flush=True)
            saved[row.key()] = row
            if options.out:
                save(options.out, saved.values())
    show(rows)
    return int(failed)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("list", help="name the rows")
    running = commands.add_parser("run", help="time the rows, and print their shares of the floor, worst first")
    showing = commands.add_parser("show", help="print saved results in that way")
    writing = commands.add_parser("docs", help="write saved results between the markers of a page")
    for command in listing, running:
        command.add_argument("--group", action="append", choices=MATRIX, help="default: all")
        command.add_argument("--match", type=pattern, default="", help="only rows whose flags match this regex")
    running.add_argument("volley", help="the binary")
    running.add_argument("--out", type=Path, help="saves each row at once, and keeps the file's other rows")
    running.add_argument("--label", default="", help="one word that tells this build or machine from others")
    for command in showing, writing:
        command.add_argument("results", type=Path, nargs="+")
    writing.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:own])
    if options.command == "run":
        return run(options, shlex.join(sys.argv[own + 1 :]))
    if options.command == "list":
        print(*(f"{row.group:<9}{row.flags}" for row in selected(options)), sep="\n")
    elif options.command == "show":
        show(load(options.results))
    else:
        write_docs(options.page, load(options.results))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RowError) as problem:
        sys.exit(str(problem))
