"""The bar chart of packets a second."""

from .results import Results
from .targets import FLOWS

WIDTH, LABELS, BARS, LINE = 720, 140, 520, 22
COLOURS = {"sidelane": "#1f6feb", "testpmd": "#afb8c1", "VPP": "#bf8700", "nftables": "#8250df"}


def chart(results: Results) -> str:
    groups = {
        flows: {row: results.spread(scenario, row) for row in results.rows(scenario)}
        for scenario, flows in FLOWS.items()
        if scenario in results.scenarios
    }
    highest = max((rate.high for rates in groups.values() for rate in rates.values()), default=1)
    scale = BARS / highest
    title = "Million 64-byte packets a second on one core, over memif: median and range"
    shapes, y = [f'<text x="12" y="24" font-weight="bold">{title}</text>'], 32
    for flows, rates in groups.items():
        y += LINE + 6
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{flows} flows</text>')
        for row, rate in rates.items():
            y += LINE
            low, high = LABELS + rate.low * scale, LABELS + rate.high * scale
            label = row.replace("dnat", "(veth)") if row.startswith("nftables") else row
            shapes += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="{LABELS}" y="{y - 12}" width="{rate.median * scale:.1f}" height="16" '
                f'fill="{COLOURS[row.split()[0]]}"/>',
                f'<path d="M{low:.1f} {y - 4}H{high:.1f}" stroke="#24292f"/>',
                f'<text x="{high + 6:.1f}" y="{y}">{rate.median:.1f}</text>',
            ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 16}" '
            f'width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#24292f">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
