"""One bar for each gain, grouped by table."""

from matplotlib.figure import Figure

from benchmarks.timing import times


def plot(tables, path):
    tables = [table for table in tables if table.gains]
    if not tables:
        return
    heights = [len(table.gains) + 0.4 for table in tables]
    figure = Figure(figsize=(7.5, 0.6 + 0.23 * sum(heights) + 0.35 * len(tables)), layout="constrained")
    panels = figure.subplots(len(tables), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    gains = [gain for table in tables for gain in table.gains.values()]
    for panel, table in zip(panels, tables):
        bars = panel.barh(list(table.gains), [gain - 1 for gain in table.gains.values()], left=1, color="#2f6db5")
        panel.bar_label(bars, [times(gain) for gain in table.gains.values()], padding=3, fontsize=9)
        panel.set_title(table.title.split(" (")[0], loc="left", fontsize=10, fontweight="bold")
        panel.set(xscale="log", xlim=(min(1, *gains), 2 * max(1, *gains)))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(which="both", length=0, labelsize=9)
    panels[-1].xaxis.set_major_formatter("{x:g}×")
    panels[-1].xaxis.set_minor_formatter("{x:g}×" if max(gains) < 5 else "")
    panels[-1].set_xlabel("times as fast as the peer")
    figure.savefig(path, dpi=110)
