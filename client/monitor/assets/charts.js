// Draws the charts that src/web/charts.rs describes.

/**
 * @typedef {"seconds" | "bytes" | "bytes_per_second" | "per_second"} Unit
 * @typedef {{times: number[], offset: number, unit: Unit, lines: [string, (number | null)[]][]}} Chart
 */

const HEIGHT = 140;

/** @type {Map<HTMLElement, {plot: uPlot, labels: string}>} */
const drawn = new Map();

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

/** @param {number} value @param {[number, string][]} units from the largest down */
function scaled(value, units) {
  const [size, name] = units.find(([size]) => value >= size) ?? units[units.length - 1];
  return value === 0 ? "0" : `${digits.format(value / size)} ${name}`;
}

/** @type {[number, string][]} */
const BYTES = ["TiB", "GiB", "MiB", "KiB", "B"].map((name, place) => [1024 ** (4 - place), name]);
const BINARY_STEPS = Array.from({ length: 45 }, (_, power) => 2 ** power);
const TIME_STEPS = [0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 864000];

/**
 * How each unit is written, the steps of its axis, and how high that axis is at least.
 * @type {Record<Unit, {write: (value: number) => string, steps?: number[], least: number}>}
 */
const UNITS = {
  seconds: {
    write: (value) =>
      scaled(value, [
        [3600, "h"],
        [60, "min"],
        [1, "s"],
      ]),
    steps: TIME_STEPS,
    least: 5,
  },
  bytes: { write: (value) => scaled(value, BYTES), steps: BINARY_STEPS, least: 1024 },
  bytes_per_second: { write: (value) => `${scaled(value, BYTES)}/s`, steps: BINARY_STEPS, least: 1024 },
  per_second: { write: (value) => `${compact.format(value)}/s`, least: 1 },
};

/** A colour of the style sheet, as it is when the chart is drawn. @param {string} name */
function colour(name) {
  return () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

/** The times have been shifted into the pages' zone. @param {number} time */
function clock(time) {
  return new Date(time * 1000).toISOString().slice(11, 16);
}

/** @param {Chart} chart @param {number} width @returns {uPlot.Options} */
function optionsFor({ unit, lines }, width) {
  const { write, steps, least } = UNITS[unit];
  const axis = {
    stroke: colour("quiet"),
    font: `11px ${getComputedStyle(document.body).fontFamily}`,
    ticks: { show: false },
  };
  // The legend has the latest value while the pointer is elsewhere.
  /** @param {(value: number) => string} write @returns {uPlot.Series.Value} */
  const legend = (write) => (plot, _, line, place) => {
    const value = plot.data[line][place ?? plot.data[0].length - 1];
    return typeof value === "number" ? write(value) : "–";
  };
  return {
    width,
    height: HEIGHT,
    padding: [12, 14, 0, 0],
    tzDate: (time) => uPlot.tzDate(new Date(time * 1000), "Etc/UTC"),
    cursor: { y: false, drag: { x: false }, sync: { key: "time" } },
    scales: { y: { range: (_, __, most) => [0, Math.max(most * 1.15, least)] } },
    axes: [
      { ...axis, size: 24, space: 60, grid: { show: false }, values: (_, times) => times.map(clock) },
      {
        ...axis,
        ...(steps && { incrs: steps }),
        size: 62,
        grid: { stroke: colour("line"), width: 1 },
        values: (_, values) => values.map(write),
      },
    ],
    series: [
      { label: "At", value: legend(clock) },
      ...lines.map(([label], place) => ({
        label,
        value: legend(write),
        stroke: colour(place === 0 ? "accent" : "second"),
        width: 1.5,
        points: { show: false },
        ...(place === 0 ? { fill: colour("accent-wash") } : { dash: [5, 4] }),
      })),
    ],
  };
}

const resizing = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    drawn.get(/** @type {HTMLElement} */ (target))?.plot.setSize({ width: contentRect.width, height: HEIGHT });
  }
});

/** @param {HTMLElement} place */
function erase(place) {
  drawn.get(place)?.plot.destroy();
  drawn.delete(place);
  resizing.unobserve(place);
}

/** Brings the page's charts up to their data. */
export function drawCharts() {
  [...drawn.keys()].filter((place) => !place.isConnected).forEach(erase);
  for (const place of /** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll("[data-chart]"))) {
    /** @type {Chart} */
    const chart = JSON.parse(place.dataset.chart ?? "");
    /** @type {uPlot.AlignedData} */
    const data = [chart.times.map((time) => time + chart.offset), ...chart.lines.map(([, values]) => values)];
    const labels = chart.lines.map(([label]) => label).join();
    if (drawn.get(place)?.labels === labels) {
      drawn.get(place)?.plot.setData(data);
    } else {
      erase(place);
      drawn.set(place, { plot: new uPlot(optionsFor(chart, place.clientWidth), data, place), labels });
      resizing.observe(place);
    }
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  [...drawn.keys()].forEach(erase);
  drawCharts();
});
