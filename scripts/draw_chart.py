"""Draws the rates from `gpuferry bench copy --json` as a chart. It needs Matplotlib."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

DIRECTIONS = {"up": "Upload", "down": "Download"}
LINES = {
    "link": ("Pinned memory, the driver", "gray", "--"),
    "ordinary": ("Pageable memory, gpuferry", "tab:blue", "-"),
    "driver": ("Pageable memory, the driver", "tab:orange", "-"),
}


def rates(report: dict[str, Any], direction: str, method: str) -> dict[int, float]:
    """GB/s by the copy's size in bytes."""
    name = re.compile(f"copy/{direction}/[^/]+/{method}")
    results = [each for each in report["results"] if name.fullmatch(each["name"])]
    if not results or not all(each["verified"] for each in results):
        raise ValueError(f"it has no verified results named {name.pattern}")
    return {each["bytes"]: each["value"] for each in results}


def draw(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    plots = figure.subplots(1, 2, sharey=True)
    for plot, (direction, title) in zip(plots, DIRECTIONS.items(), strict=True):
        for method, (label, color, style) in LINES.items():
            points = rates(report, direction, method)
            plot.semilogx(points.keys(), points.values(), style, color=color, label=label)
        plot.set(title=title, xlabel="Size of the copy")
        plot.xaxis.set_major_formatter(EngFormatter("B"))
    plots[0].set(ylabel="GB/s", ylim=(0, None))
    figure.legend(handles=plots[0].lines, loc="outside lower center", ncols=len(LINES))
    device = report["device"]
    figure.suptitle(f"{device['name']}, {device['workers']} workers", parse_math=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the benchmark's JSON")
    parser.add_argument("chart", type=Path, help="an .svg or .png file to write")
    arguments = parser.parse_args()
    try:
        figure = draw(json.loads(arguments.report.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        remedy = "save the output of `gpuferry bench copy --json` on a machine with a GPU"
        parser.error(f"can't draw {arguments.report}: {error}; {remedy}")
    figure.savefig(arguments.chart)


if __name__ == "__main__":
    main()
