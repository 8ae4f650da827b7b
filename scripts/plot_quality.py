"""Draws docs/quality.svg from the table of SmolLM2-135M in docs/quality.md."""

import math
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_ROW = re.compile(
    r"^\| `(\w+)` \| (light|llama\.cpp[^|]*) \| ([\d.]+) (?:\|[^|]+){3}\| ([\d.]+) \|", re.M
)
_SIZES, _KLS = range(60, 120, 10), (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_OURS, _THEIRS = "#0b5cc4", "#b4531c"


def _x(size: float) -> float:
    return round(70 + (size - _SIZES[0]) * 10, 1)


def _y(kl: float) -> float:
    return round(20 + 200 * math.log10(_KLS[-1] / kl), 1)


def _text(x: float, y: float, words: object, more: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {more}>{words}</text>'


def main() -> None:
    table = (DOCS / "quality.md").read_text(encoding="utf-8").partition("| SmolLM2-135M |")[2]
    rows = [(f, m, float(s), float(kl)) for f, m, s, kl in _ROW.findall(table.split("\n\n")[0])]
    parts = ['<rect width="660" height="420" fill="white"/>']
    for kl in _KLS:
        parts += [f'<path d="M70 {_y(kl)}H640" stroke="#dde2ea"/>']
        parts += [_text(62, _y(kl) + 4, kl, 'text-anchor="end"')]
    parts += [_text(_x(size), 385, size, 'text-anchor="middle"') for size in _SIZES]
    parts += [_text(300, 408, "MB of weights")]
    parts += [_text(-270, 20, "KL from the source (lower is better)", 'transform="rotate(-90)"')]
    mixed = sorted((_x(size), _y(kl)) for form, _, size, kl in rows if form == "q4f16_mix")
    points = " ".join(f"{x},{y}" for x, y in mixed)
    parts += [f'<polyline points="{points}" fill="none" stroke="{_OURS}" stroke-width="2"/>']
    parts += [_text(mixed[-2][0] - 80, mixed[-2][1] + 10, "q4f16_mix", f'fill="{_OURS}"')]
    for form, method, size, kl in rows:
        colour, x, y = _OURS if method == "light" else _THEIRS, _x(size), _y(kl)
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>']
        if form != "q4f16_mix":
            label = f"{form} --pure" if "pure" in method else form
            parts += [_text(x + 8, y + 2, label, f'fill="{colour}"')]
    parts += [_text(470, 45, "● modelkiln, light effort", f'fill="{_OURS}"')]
    parts += [_text(470, 65, "● llama.cpp", f'fill="{_THEIRS}"')]
    start = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 420" font-size="13" '
    lines = [start + 'font-family="sans-serif" fill="#111827">', *parts, "</svg>\n"]
    (DOCS / "quality.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
