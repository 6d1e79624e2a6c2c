#!/usr/bin/env python3
"""Draws the chart of docs/performance.md: volley bench --profile --json ... | scripts/chart_profile.py > chart.svg"""

import html
import json
import sys

WIDTH, LEFT, LONGEST, TOP, ROW = 720, 150, 480, 56, 30
TIME_COLOUR, FLOOR_COLOUR = "#9ec1e8", "#1f5fa8"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{html.escape(words)}</text>'


def bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{max(width, 0):.0f}" height="{height:.0f}" fill="{colour}"/>'


def main() -> None:
    result = json.load(sys.stdin)
    classes = sorted(result["profile"], key=lambda each: -each["seconds"])
    if not classes:
        sys.exit("the result has no profile; give bench --profile")
    if result["draft"]["proposed"]:
        sys.exit("the floor of a round includes its drafting, and a profile does not; give bench --draft 0")
    bandwidth = sum(each["bytes"] for each in classes) / (result["floor_milliseconds"] / 1000)
    scale = LONGEST / classes[0]["seconds"]
    height = TOP + ROW * len(classes) + 8
    parts = [
        bar(0, 0, WIDTH, height, "white"),
        text(LEFT, 20, f"A decode step on {result['device']}"),
        bar(LEFT, 32, 12, 12, TIME_COLOUR) + text(LEFT + 18, 43, "measured"),
        bar(LEFT + 110, 35, 12, 6, FLOOR_COLOUR) + text(LEFT + 128, 43, "its bytes at the memory's bandwidth"),
    ]
    for index, each in enumerate(classes):
        y, width = TOP + ROW * index, scale * each["seconds"]
        parts += [
            text(LEFT - 8, y + 16, each["class"].replace("_", " "), "end"),
            bar(LEFT, y, width, 22, TIME_COLOUR),
            bar(LEFT, y + 7, scale * each["bytes"] / bandwidth, 8, FLOOR_COLOUR),
            text(LEFT + width + 6, y + 16, f"{1e6 * each['seconds']:,.0f} µs"),
        ]
    size = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="14"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
