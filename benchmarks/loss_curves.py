"""Trains the demo under several layouts, and draws their losses over each other as SVG."""

import argparse
import json
import tempfile
from pathlib import Path

from megatron_lite.cli.commands import run_command

# Each line is narrower than the one beneath it, so that all stay visible.
LAYOUTS = {
    "--dp 1": ("#c6dbef", 9.0),
    "--tp 2 --pp 2": ("#4292c6", 5.5),
    "--cp 2 --dp 2 --zero-stage 3": ("#f6cf82", 3.0),
    "--pp 2 --pipeline-schedule zbv --dp 2": ("#222222", 1.0),
}
_WIDTH, _HEIGHT, _MARGIN = 900, 300, 40


def losses(layout: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--device cpu --log-interval 1 --eval-iters 0 --metrics-file {folder}/metrics {layout}"
        run_command("pretrain-llama", flags.split())
        return [json.loads(line)["loss"] for line in Path(folder, "metrics").read_text().splitlines()]


def draw(curves: dict[str, list[float]]) -> str:
    first = next(iter(curves.values()))
    low, high = min(first) - 0.1, max(first) + 0.1

    def place(step: int, loss: float) -> tuple[float, float]:
        x = _MARGIN + (_WIDTH - 2 * _MARGIN) * step / len(first)
        return round(x, 1), round(10 + (_HEIGHT - _MARGIN) * (high - loss) / (high - low), 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for level in (half / 2 for half in range(int(2 * low) + 1, int(2 * high) + 1)):
        y = place(0, level)[1]
        parts.append(
            f'<path d="M{_MARGIN} {y}H{_WIDTH - _MARGIN}" stroke="#eee"/><text x="8" y="{y + 4}">{level}</text>'
        )
    for step in range(20, len(first) + 1, 20):
        parts.append(f'<text x="{place(step, low)[0]}" y="{_HEIGHT - 8}" text-anchor="middle">step {step}</text>')
    for number, (layout, curve) in enumerate(curves.items()):
        (colour, width), y = LAYOUTS[layout], 24 + 20 * number
        style = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
        points = " ".join("{},{}".format(*place(step, loss)) for step, loss in enumerate(curve, 1))
        gap = max(abs(ours - theirs) for ours, theirs in zip(curve, first, strict=True))
        note = f"loss at most {gap:.0e} away" if number else "one process"
        parts.append(f'<polyline points="{points}" {style}/><path d="M400 {y}h30" {style}/>')
        parts.append(f'<text x="440" y="{y + 4}">{layout}: {note}</text>')
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.parse_args().picture.write_text(draw({layout: losses(layout) for layout in LAYOUTS}))
