"""The survey as one picture: a line for each feature, and a mark for each case."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surveyed.results import LEAST_SHARE, Result

MARKS = {
    "default": ("o", "#1f77b4", "all threads"),
    "1-thread": ("s", "#2ca02c", "1 thread"),
    "avx2": ("^", "#ff7f0e", "AVX2"),
    "memory": ("D", "#9467bd", "peak memory"),
    "first call": ("x", "#555555", "first call"),
}
TICKS = {1 / 16: "1/16", 1 / 4: "1/4", 1 / 2: "1/2", 1: "1", 2: "2", 4: "4", 16: "16"}


def _panel(axes: Axes, results: list[Result], title: str, lines: int) -> None:
    ratios: dict[tuple[str, str], list[float]] = {}
    for result in results:
        ratios.setdefault((result.area, result.feature), []).append(result.ratio)
    rows = sorted(ratios, key=lambda row: statistics.median(ratios[row]))
    for setting, (marker, colour, name) in MARKS.items():
        cases = [result for result in results if result.setting == setting]
        x = [min(max(result.ratio, min(TICKS)), max(TICKS)) for result in cases]
        y = [rows.index((result.area, result.feature)) for result in cases]
        axes.scatter(x, y, s=14, marker=marker, color=colour, alpha=0.6, linewidths=0.8, label=name)
    if not any(result.is_limit for result in results):
        axes.axvspan(0, LEAST_SHARE, color="#d62728", alpha=0.07, linewidth=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(TICKS) / 1.2, max(TICKS) * 1.2), ylim=(lines - 0.3, -0.7))
    axes.set_title(title, fontsize=10)
    axes.set_xticks(list(TICKS), list(TICKS.values()), fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{feature} ({area})" for area, feature in rows], fontsize=7.5)
    axes.minorticks_off()
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)


def draw(results: list[Result], path: Path) -> None:
    modules = ("linear", "layers", "training", "compiled", "cpp", "checkpoints")
    panels = {
        "Layers, over their peers": [r for r in results if not r.is_limit and r.area in modules],
        "Functions, over their peers": [r for r in results if not r.is_limit and r.area not in modules],
        "Over moving the bytes, or importing": [r for r in results if r.is_limit],
    }
    lines = max(len({result.key[:2] for result in chosen}) for chosen in panels.values())
    figure = Figure(figsize=(16, 1.4 + 0.17 * lines), layout="constrained")
    for axes, (title, chosen) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        _panel(axes, chosen, title, lines)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(MARKS), frameon=False)
    figure.suptitle(f"nybble's speed in {len(results)} cases. Right is better; marks past the ends are drawn on them")
    figure.savefig(path, dpi=100)
