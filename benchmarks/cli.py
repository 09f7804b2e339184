"""The benchmarks' command line: argument parsing, and output as a Markdown table or an SVG chart."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from html import escape

_LABEL_WIDTH, _MAX_BAR_WIDTH, _ROW_HEIGHT = 290, 380, 28


def create_parser(description):
    """Return a parser whose `--help` prints `description` without rewrapping it."""
    return ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)


def print_timing_table(heading, timings, reference):
    """Print `timings` in microseconds, each with its ratio to `timings[reference]`."""
    print(f"| {heading} | µs | ratio |\n|---|---|---|")
    for label, microseconds in timings.items():
        print(f"| {label} | {microseconds:,.2f} | {microseconds / timings[reference]:.2f} |")
    print()


def render_bar_chart(title, values, highlight_count):
    """Return an SVG chart of `values`, with the first `highlight_count` bars in colour.

    The background is opaque, so that the chart is legible in a dark theme.
    """
    width, height = _LABEL_WIDTH + _MAX_BAR_WIDTH + 60, _ROW_HEIGHT * (len(values) + 2)
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="{_LABEL_WIDTH}" y="{_ROW_HEIGHT - 4}" font-weight="bold">{escape(title)}</text>',
    ]
    for index, (name, value) in enumerate(values.items()):
        top, bar_width = _ROW_HEIGHT * (index + 1.4), _MAX_BAR_WIDTH * value / max(values.values())
        colour, label = "#2563eb" if index < highlight_count else "#9ca3af", escape(name.replace("`", ""))
        elements += (
            f'<text x="{_LABEL_WIDTH - 10}" y="{top + 14:.0f}" text-anchor="end">{label}</text>',
            f'<rect x="{_LABEL_WIDTH}" y="{top:.0f}" width="{bar_width:.0f}" height="19" fill="{colour}"/>',
            f'<text x="{_LABEL_WIDTH + bar_width + 6:.0f}" y="{top + 14:.0f}">{value:.1f}</text>',
        )
    return "\n".join([*elements, "</svg>\n"])
