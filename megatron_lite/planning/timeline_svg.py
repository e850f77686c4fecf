"""Draws a schedule's timeline as SVG."""

from pathlib import Path

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.pipeline.schedules import B, F, W
from megatron_lite.pipeline.simulator import Timeline
from megatron_lite.utils.errors import UserError

_WIDTH, _MARGIN, _ROW = 1000, 56, 26
# For a rank's first stage, its second, and so on in turn.
_COLOURS = {F: ("#8ec1ee", "#2f6fb3"), B: ("#9ad9a6", "#2f8a4c"), W: ("#f6cf82", "#b97a12")}


def write_timeline(path: str, timeline: Timeline, layout: LayoutConfig) -> None:
    title = f"{layout.schedule}, PP {layout.pp}, {timeline.schedule.micro_batches} micro-batches"
    try:
        Path(path).write_text(draw_timeline(timeline, f"{title}: {timeline.bubble:.1%} idle"))
    except OSError as error:
        raise UserError(f"Cannot write --timeline {path}: {error.strerror}.") from None


def draw_timeline(timeline: Timeline, title: str) -> str:
    placement, ranks = timeline.schedule.placement, len(timeline.schedule.actions)
    scale, height = (_WIDTH - _MARGIN - 8) / timeline.duration, _ROW * (ranks + 2)
    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>', f'<text x="4" y="17">{title}</text>']
    parts += [f'<text x="4" y="{_ROW * (rank + 1) + 17}">rank {rank}</text>' for rank in range(ranks)]
    for rank, (kind, stage, micro_batch), start, end in timeline.events:
        x, y, width = _MARGIN + start * scale, _ROW * (rank + 1), (end - start) * scale
        is_dark = placement[:stage].count(rank) % 2
        parts.append(
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW - 2}" fill="{_COLOURS[kind][is_dark]}" '
            f'stroke="white" stroke-width="{min(1, width / 5):.1f}"/>'
        )
        if width >= 7 * len(str(micro_batch)) + 2:
            style = f'text-anchor="middle" fill="{"white" if is_dark else "black"}"'
            parts.append(f'<text x="{x + width / 2:.1f}" y="{y + 16}" {style}>{micro_batch}</text>')
    names = {F: "forward", B: "backward", W: "weight gradients"}
    for number, kind in enumerate(timeline.schedule.kinds):
        x, y = _MARGIN + 110 * number, height - _ROW + 6
        parts.append(f'<rect x="{x}" y="{y}" width="14" height="14" fill="{_COLOURS[kind][0]}"/>')
        parts.append(f'<text x="{x + 19}" y="{y + 11}">{names[kind]}</text>')
    frame = f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>'
    return "\n".join([opening, *parts, "</svg>\n"])
