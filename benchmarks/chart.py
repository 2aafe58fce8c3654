"""Draws the JSON of a run as an SVG: each arm's speed as a multiple of FSDP2's."""

import argparse
import json
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

WIDTH, LEFT, BAR_SPACE, ROW = 760, 310, 320, 18
COLOURS = {"ours": "#1f6fd0", "fsdp2": "#d9822b", "limit": "#c9ced6", "flat": "#c9ced6"}


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(content)}</text>'


def draw(machine: str, results: list[dict[str, Any]]) -> str:
    fastest = max(r["median_ms"]["fsdp2"] / min(r["median_ms"].values()) for r in results)
    parts = [
        text(12, 24, "Speed as a multiple of FSDP2's", 'font-size="15" font-weight="bold"'),
        text(12, 42, machine, 'fill="#555" font-size="11"'),
    ]
    y = 60
    for result in results:
        medians = result["median_ms"]
        parts.append(text(12, y + 12, result["label"], 'font-weight="bold"'))
        parts.append(text(12, y + 12 + ROW, result["suite"], 'fill="#555"'))
        for arm, time in medians.items():
            speed = medians["fsdp2"] / time
            length = BAR_SPACE * speed / fastest
            colour = COLOURS.get(arm.partition("-")[0], "#7d8794")
            parts += [
                text(LEFT - 8, y + 12, arm, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>',
                text(LEFT + length + 6, y + 12, f"{speed:.2f}x ({time:,.0f} ms)"),
            ]
            y += ROW
        y += ROW
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
            f'viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="12">',
            f'<rect width="{WIDTH}" height="{y}" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench chart", description=__doc__)
    parser.add_argument("json", type=Path, help="written by scripts/bench --json")
    parser.add_argument("svg", type=Path)
    args = parser.parse_args(argv)
    try:
        run = json.loads(args.json.read_bytes())
        results = [r for r in run["results"] if r["compared"] and "fsdp2" in r["median_ms"]]
        if not results:
            parser.error(f"{args.json} holds no comparison with FSDP2")
        args.svg.write_text(draw(run["machine"], results), encoding="utf-8")
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError):
        parser.error(f"{args.json} is not what scripts/bench --json writes")
