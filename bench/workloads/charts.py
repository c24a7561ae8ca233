"""Draws the charts from result files of `gpunap bench --json`: latency.png, phases.png and dirty.png.

Where several files have the same row, the last one counts. Failed rows are left out, and so is a chart without data.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.pyplot as plt

Row = dict[str, Any]
GIB = 2**30
COLOURS = {
    "gpunap": "#0072B2",
    "gpunap in-process": "#56B4E9",
    "cuda-checkpoint": "#D55E00",
    "cuda-checkpoint tuned": "#E69F00",
}
DIRECTIONS = [("out", "Suspend", "to_host_gb_per_s"), ("back", "Resume", "to_gpu_gb_per_s")]


def load(files: list[Path]) -> tuple[Row, list[Row]]:
    """The GPU and the good rows."""
    gpus, rows = [], {}
    for file in files:
        try:
            results = json.loads(file.read_text())
            if results["simulated"]:
                sys.exit(f"{file} is from the simulated driver, which yields no speed figures")
            gpus.append(results["machine"]["gpu"])
            for row in results["rows"]:
                if row["status"] == "ok" and row["cycles"]:
                    rows[row["case"], row["variant"], row["peer"], round(row["bytes"] / GIB)] = row
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"{file} is not a result file of `gpunap bench`: {error}")
    if len(names := {gpu["name"] for gpu in gpus}) > 1:
        sys.exit(f"the files are from different GPUs: {', '.join(sorted(names))}")
    return gpus[-1], list(rows.values())


def later(row: Row) -> list[Row]:
    """The cycles after the first, or the first if it is the only one."""
    cycles: list[Row] = row["cycles"]
    return cycles if row["warm"] else cycles[1:] or cycles


def latency(gpu: Row, rows: list[Row]) -> Any:
    rows = [row for row in rows if row["case"] in ("random", "sizes", "random-64")]
    if not rows:
        return None
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True)
    sizes = sorted({row["bytes"] / GIB for row in rows})
    for axes, (key, title, link) in zip(panels, DIRECTIONS, strict=True):
        for peer, colour in COLOURS.items():
            own = sorted((row for row in rows if row["peer"] == peer), key=lambda row: int(row["bytes"]))
            if not own:
                continue
            x = [row["bytes"] / GIB for row in own]
            times = [[cycle[f"{key}_seconds"] for cycle in later(row)] for row in own]
            y = [statistics.median(each) for each in times]
            axes.plot(x, y, "o-", color=colour, label=peer, markersize=5)
            axes.vlines(x, [min(each) for each in times], [max(each) for each in times], color=colour)
            rise = {"gpunap": -7, "gpunap in-process": 1}.get(peer, -3)
            axes.annotate(f"{y[-1]:.2f} s", (x[-1], y[-1]), (7, rise), textcoords="offset points", color=colour)
        if len(sizes) > 1:
            axes.plot(sizes, [size * GIB / 1e9 / gpu[link] for size in sizes], "--", color="grey", label="the link")
        else:
            axes.axhline(sizes[0] * GIB / 1e9 / gpu[link], linestyle="--", color="grey", label="the link")
        axes.set(title=title, xlabel="GPU memory, all changed (GiB)", yscale="log", xlim=(0, sizes[-1] * 1.18))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("Seconds (median and range)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def phase_times(row: Row, key: str) -> dict[str, float]:
    """The median time of each phase, in the command's order."""
    times: dict[str, list[float]] = {}
    for cycle in later(row):
        own: dict[str, float] = {}
        for phase in (cycle[key] or {}).get("phases", []):
            own[phase["name"]] = own.get(phase["name"], 0) + phase["seconds"]
        for name, seconds in own.items():
            times.setdefault(name, []).append(seconds)
    return {name: statistics.median(each) for name, each in times.items()}


def next_colour(taken: dict[str, Any]) -> Any:
    """The ten strong colours, and then their pale twins."""
    turn, place = divmod(len(taken) % 20, 10)
    return matplotlib.colormaps["tab20"](2 * place + turn)


def phases(_: Row, rows: list[Row]) -> Any:
    rows = [row for row in rows if row["peer"] == "gpunap" and not row["variant"] and row["case"] != "sizes"]
    if not rows:
        return None
    figure, panels = plt.subplots(1, 2, figsize=(11, 2.6 + 0.35 * len(rows)), sharey=True, sharex=True)
    places = range(len(rows))
    colours: dict[str, Any] = {}
    for axes, (key, title, _link) in zip(panels, DIRECTIONS, strict=True):
        times = [phase_times(row, key) for row in rows]
        left = [0.0] * len(rows)
        for name in dict.fromkeys(name for each in times for name in each):
            widths = [each.get(name, 0) for each in times]
            axes.barh(places, widths, 0.6, left, label=name, color=colours.setdefault(name, next_colour(colours)))
            left = [start + width for start, width in zip(left, widths, strict=True)]
        waits = [statistics.median(cycle[f"{key}_seconds"] for cycle in later(row)) for row in rows]
        axes.plot(waits, places, "k|", markersize=16, markeredgewidth=2, label="the caller's wait")
        axes.set(title=title, xlabel="Seconds; phases that overlap add up to more than the wait")
    keys = {label: key for axes in panels for key, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(keys.values(), keys.keys(), loc="outside lower center", ncols=5, frameon=False)
    panels[0].set_yticks(places, [f"{row['case']}, {row['bytes'] / GIB:.1f} GiB" for row in rows])
    panels[0].invert_yaxis()
    panels[0].set_xlim(0, panels[0].get_xlim()[1] * 1.04)
    return figure


def dirty(_: Row, rows: list[Row]) -> Any:
    rows = [row for row in rows if row["peer"] == "gpunap" and "dirty_percent" in row["facts"]]
    if not rows:
        return None
    figure, (moved, time) = plt.subplots(1, 2, figsize=(10, 4))
    for layout, style, colour in [("contiguous", "o-", "#0072B2"), ("scattered", "x--", "#009E73")]:
        # With nothing or everything changed there is no layout.
        own = [row for row in rows if row["facts"]["layout"] in (layout, "")]
        own.sort(key=lambda row: int(row["facts"]["dirty_percent"]))
        x = [row["facts"]["dirty_percent"] for row in own]
        moved.plot(x, [row["moved_bytes"] / GIB for row in own], style, color=colour, label=layout)
        time.plot(x, [row["later"]["out_seconds"]["median"] for row in own], style, color=colour, label=layout)
    moved.set(title=f"Moved by a later suspend of {rows[0]['bytes'] / GIB:.0f} GiB", ylabel="GiB")
    time.set(title="Its time", ylabel="Seconds (median)")
    for axes in (moved, time):
        axes.set_xlabel("Changed since the previous suspend (%)")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.04)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files that `gpunap bench --json` wrote")
    parser.add_argument("--to", type=Path, default=Path(), help="the folder for the charts")
    options = parser.parse_args()
    matplotlib.use("Agg")
    plt.rcParams.update({"figure.constrained_layout.use": True, "axes.spines.top": False, "axes.spines.right": False})
    gpu, rows = load(options.results)
    options.to.mkdir(parents=True, exist_ok=True)
    for chart in (latency, phases, dirty):
        path = options.to / f"{chart.__name__}.png"
        if (figure := chart(gpu, rows)) is None:
            print(f"no rows for {path}")
            continue
        figure.suptitle(gpu["name"], color="grey", fontsize="medium")
        figure.savefig(path, dpi=130)
        print(f"drew {path}")


if __name__ == "__main__":
    main()
