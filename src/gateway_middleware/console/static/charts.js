// Draws each `[data-chart]` with uPlot. `Chart` in rendering.py describes the data.

const decimal = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const percent = new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 1 });
const formatSeconds = (value) => (value < 1 ? `${decimal.format(value * 1000)} ms` : `${decimal.format(value)} s`);
const valueFormatters = { count: decimal.format, money: decimal.format, ratio: percent.format, seconds: formatSeconds };
const tickFormatters = { ...valueFormatters, count: compact.format, money: compact.format };
const formatUtc = (time) => new Date(time * 1000).toISOString().replace("T", " ");
const font = "12px system-ui, sans-serif";
const integerSteps = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((factor) => factor * 10 ** power)).flat();
const plots = [];

for (const figure of document.querySelectorAll("[data-chart]")) {
  const chart = JSON.parse(figure.dataset.chart);
  const bindColor = (name) => () => getComputedStyle(figure).getPropertyValue(name);
  const axis = { font, stroke: bindColor("--muted"), grid: { stroke: bindColor("--line"), width: 1 }, ticks: { show: false } };
  const formatTimeTicks = (_, ticks, __, ___, step) => ticks.map((tick) => formatUtc(tick).slice(...(step < 86400 ? [11, 16] : [0, 10])));
  const getSize = () => ({ width: figure.querySelector("figcaption").clientWidth, height: 190 });
  const lines = Object.entries(chart.lines);
  const x = chart.x_label
    ? { label: chart.x_label, value: (_, value) => (value == null ? "" : decimal.format(value)) }
    : { label: "UTC", value: (_, time) => (time == null ? "" : formatUtc(time).slice(0, 16)) };
  const options = {
    ...getSize(),
    padding: [12, 28, 0, 0],
    tzDate: (time) => uPlot.tzDate(new Date(time * 1000), "Etc/UTC"),
    cursor: { y: false },
    scales: { x: { time: !chart.x_label }, y: { range: (_, __, max) => [0, max ? max * 1.1 : 1] } },
    axes: [
      { ...axis, size: 34, gap: 9, space: 80, ...(chart.x_label ? {} : { values: formatTimeTicks }) },
      { ...axis, size: 58, space: 24, ...(chart.unit === "count" ? { incrs: integerSteps } : {}), values: (_, ticks) => ticks.map((tick) => tickFormatters[chart.unit](tick)) },
    ],
    series: [
      x,
      ...lines.map(([label], index) => ({
        label,
        width: 2,
        stroke: bindColor(`--series-${(index % 5) + 1}`),
        fill: lines.length === 1 ? bindColor("--series-fill") : undefined,
        paths: chart.stepped ? uPlot.paths.stepped({ align: 1 }) : undefined,
        // A value between two gaps has no line, so it needs a point.
        points: { show: false, size: 5, filter: (plot, series) => findIsolatedIndexes(plot.data[series]) },
        value: (_, value) => (value == null ? "" : valueFormatters[chart.unit](value)),
      })),
    ],
  };
  const plot = new uPlot(options, [chart.x, ...lines.map(([, values]) => values)], figure);
  new ResizeObserver(() => plot.setSize(getSize())).observe(figure.querySelector("figcaption"));
  plots.push(plot);
}

function findIsolatedIndexes(values) {
  return [...values.keys()].filter((index) => values[index] != null && values[index - 1] == null && values[index + 1] == null);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plots.forEach((plot) => plot.redraw()));
