"""The step benchmark's speed ratios as an SVG bar chart."""

from collections.abc import Mapping

LEFT, ROW, UNIT = 150, 26, 110


def chart(ratios: Mapping[str, float]) -> str:
    width, height = LEFT + UNIT * max(*ratios.values(), 1) + 60, ROW * (len(ratios) + 2.5)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">Training speed over PyTorch\'s best</text>',
    ]
    for n, (name, ratio) in enumerate(ratios.items()):
        y, end = ROW * (n + 1.3), LEFT + UNIT * ratio
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14:.0f}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y:.0f}" width="{end - LEFT:.0f}" height="19" fill="#3b74b8"/>',
            f'<text x="{end + 6:.0f}" y="{y + 14:.0f}">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} 30V{height - 26:.0f}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{LEFT + UNIT}" y="{height - 10:.0f}" text-anchor="middle">PyTorch</text>',
    ]
    size = f'width="{width:.0f}" height="{height:.0f}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
