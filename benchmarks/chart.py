"""Draws the README's chart: `python -m benchmarks.chart RECORDS docs/pictures/speed.png`. It needs matplotlib."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_IMAGE_LOADERS = {
    "Feedline": "Feedline",
    "DALI on the CPU": "DALI (CPU)",
    "FFCV, normalising in its own kernel": "FFCV",
    "`DataLoader`, torchvision's decoder": "DataLoader",
}
# How a comparison's title starts, then the panel's title and the name of each contender that it shows.
PANELS = {
    "Random-resized crop": ("ImageNet training recipe: images a second", _IMAGE_LOADERS),
    "Resize 256": ("ImageNet evaluation recipe: images a second", _IMAGE_LOADERS),
    "768 utterances at 16,000": (
        "LibriSpeech, unpacked: seconds of audio a second",
        {"Feedline": "Feedline", "lhotse": "lhotse"},
    ),
    "PushT": (
        "PushT video, unpacked: windows a second",
        {"Feedline": "Feedline", "`LeRobotDataset`, torchcodec": "LeRobot"},
    ),
}
MEASURES = {"first_epoch": ("First epoch, with setup", "#9db8d9"), "rates": ("Later epochs", "#1f4e8c")}


def draw(records: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (start, (title, names)) in zip(
        figure.subplots(2, 2, height_ratios=[2, 1]).flat, PANELS.items(), strict=True
    ):
        record = next(each for each in reversed(records) if each["title"].startswith(start))
        shown = [name for name in names if name in record["rates"]]
        for shift, (measure, (label, colour)) in zip((-0.2, 0.2), MEASURES.items(), strict=True):
            rates = [median(record[measure][name]) for name in shown]
            bars = axes.barh(np.arange(len(shown)) + shift, rates, 0.4, color=colour, label=label)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set(yticks=range(len(shown)), yticklabels=[names[name] for name in shown], xticks=[], xmargin=0.14)
        axes.set_title(title, loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


if __name__ == "__main__":
    draw(list(map(json.loads, Path(sys.argv[1]).read_text().splitlines()))).savefig(sys.argv[2], dpi=110)
