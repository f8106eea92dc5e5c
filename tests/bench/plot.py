#!/usr/bin/env python3
"""Draw docs/benchmarks.png from the tables of docs/benchmarks.md. Needs matplotlib."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[2] / "docs/benchmarks.md"

# For each row of a panel, a ratio for each kind of work.
Ratios = dict[str, dict[str, float]]


def ratios_under(heading: str) -> Ratios:
    """The cells that start with a ratio, of a section's first table that has any."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2]
    table = next(block for block in section.split("\n\n") if block.startswith("|") and "×" in block)
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in table.splitlines())
    kinds = [name.removesuffix(" ratio") for name in header]
    return {
        row[0]: {kind: float(cell.partition("×")[0]) for kind, cell in zip(kinds, row) if "×" in cell} for row in rows
    }


def draw(axes: Any, heading: str) -> None:
    ratios = ratios_under(heading)
    fullest = max(ratios.values(), key=len)
    kinds = list(fullest)
    height = 0.8 / len(kinds)
    for index, kind in enumerate(kinds):
        places = [row - 0.4 + (index + 0.5) * height for row in range(len(ratios))]
        bars = axes.barh(places, [row.get(kind, math.nan) for row in ratios.values()], height, label=kind)
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set(title=heading, xlabel="times as fast")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.legend(loc="upper right", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    cuda, cpu = figure.subplots(1, 2)
    draw(cuda, "CUDA, against vLLM")
    cuda.set_xscale("log")
    cuda.set_xlim(0.8, 10)
    cuda.set_xticks([1, 1.5, 2, 3, 5], ["1", "1.5", "2", "3", "5"])
    cuda.minorticks_off()
    draw(cpu, "CPU, against llama.cpp")
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
