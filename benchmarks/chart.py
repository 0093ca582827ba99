"""Draws the output of side_by_side.py. It needs matplotlib.

Run: python -m benchmarks.chart RESULTS.jsonl OUT.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def draw(records: list[dict], out: str) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(9, 0.9 + 0.35 * len(records)), layout="constrained")
    titles = [f"{Path(record['model']).name}: {record['title']}" for record in records]
    axes.barh(titles, [record["ratio"] for record in records], height=0.55, color="#8fb4e3")
    for title, record in zip(titles, records, strict=True):
        axes.plot(record["ratios"], [title] * len(record["ratios"]), ".", color="#17365d")
    axes.axvline(1, color="#555555", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("tokens a second, as a multiple of the faster peer's (dots are rounds)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    results, out = sys.argv[1:]
    draw([json.loads(line) for line in Path(results).read_text().splitlines()], out)
