"""scripts/benchmark.py, on a tiny shape."""

import json
import pathlib
import subprocess
import sys
from typing import Any

import pytest
from serving import PATIENCE, ROOT

VOLLEY = ROOT / "build/bin/volley"


def benchmark(*arguments: object, status: int = 0) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-B", str(ROOT / "scripts/benchmark.py"), *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == status, ended.stderr
    return ended


def saved_rows(path: pathlib.Path) -> list[dict[str, Any]]:
    return json.loads(path.read_text())["rows"]


@pytest.fixture
def tiny(tmp_path: pathlib.Path) -> list[object]:
    shape = json.loads((ROOT / "tests/data/models/qwen4_exp_mtp/config.json").read_text())
    shape["text_config"]["moe_intermediate_size"] = 128  # whole blocks of every format
    (tmp_path / "shape.json").write_text(json.dumps(shape))
    return ["--", "--model", tmp_path / "shape.json", "--device", "cpu", "--threads", 1, "--context", 80, "--runs", 1]


def test_groups_add_up_in_one_file_and_fill_a_page(tmp_path: pathlib.Path, tiny: list[object]) -> None:
    out, page = tmp_path / "results.json", tmp_path / "page.md"
    printed = benchmark("run", VOLLEY, "--out", out, "--group", "drafts", "--match", "int8($| --draft)", *tiny).stdout
    shares = [int(line.partition("%")[0]) for line in printed.splitlines()[1:]]
    assert len(shares) == 4 and shares == sorted(shares)
    assert benchmark("show", out).stdout == printed

    benchmark("run", VOLLEY, "--out", out, "--group", "serve", "--label", "other", *tiny)
    rows = saved_rows(out)
    assert [row["group"] for row in rows] == 4 * ["drafts"] + 2 * ["serve"]
    assert [row["result"]["sequences"] for row in rows if "served_tokens_per_second" in row["result"]] == [1, 16]

    marked = "".join(f"<!-- benchmark: {name} -->\nold\n<!-- end -->\n" for name in ("drafts", "serve other", "serve"))
    page.write_text(f"before\n{marked}after\n")
    assert "results for 4 of 8 rows" in benchmark("docs", out, "--page", page).stderr
    written = page.read_text()
    drafts, served, unmeasured, _ = written.split("<!-- end -->")
    ratio = rows[1]["result"]["round_milliseconds"] / rows[0]["result"]["round_milliseconds"]
    assert f"| {ratio:.2f} |" in next(line for line in drafts.splitlines() if rows[1]["flags"] in line)
    assert "Over HTTP" in served and "Over HTTP" not in drafts
    assert "\nold\n" in unmeasured and "\nold\n" not in drafts + served
    assert written.startswith("before\n") and written.endswith("after\n")
    benchmark("docs", out, "--page", page)
    assert page.read_text() == written


def test_a_failed_row_is_saved_and_the_others_run(tmp_path: pathlib.Path, tiny: list[object]) -> None:
    out = tmp_path / "results.json"
    groups = ["--group", "profile", "--group", "contexts", "--match", "int8 (--profile|--context 130)"]
    assert "one rank on a GPU" in benchmark("run", VOLLEY, "--out", out, *groups, *tiny, status=1).stdout
    assert [bool(row["result"]) for row in saved_rows(out)] == [False, True]
    assert "failed" in benchmark("run", VOLLEY, "--match", "context 130", *tiny, "--device-memory", "1000").stdout


def test_other_versions_and_broken_markers_are_refused(tmp_path: pathlib.Path) -> None:
    out, page = tmp_path / "results.json", tmp_path / "page.md"
    out.write_text('{"version": 0}')
    assert "version 0" in benchmark("show", out, status=1).stderr
    out.write_text('{"version": 1, "rows": []}')
    page.write_text("<!-- benchmark: drafts -->\ntext\n<!-- benchmark: serve -->\n<!-- end -->\n")
    assert "<!-- end -->" in benchmark("docs", out, "--page", page, status=1).stderr


@pytest.mark.parametrize("shape", sorted((ROOT / "configs/models").iterdir()), ids=lambda path: path.stem)
def test_every_shape_can_be_planned(shape: pathlib.Path) -> None:
    command = [VOLLEY, "plan", "--model", shape, "--gpus", "8xh100-sxm5-80gb", "--json"]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE).stdout)
    assert plan["predicted"]["decode_tokens_per_second"] > 0
