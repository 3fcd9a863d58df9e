"use strict";
// Each chart is drawn twice: for the screen, and light and at a fixed size for print and for saving.

const LIGHT = {
  text: "#1b2420", soft: "#5a665f", rule: "#e0e5e1", card: "#ffffff", curve: "#66756d",
  green: "#1a9466", orange: "#d9701f", blue: "#3a76c4", purple: "#9566c0",
};
const DARK = {
  text: "#e7ede9", soft: "#9daba3", rule: "#2d3833", card: "#19201d", curve: "#9daba3",
  green: "#46c791", orange: "#f09a55", blue: "#6aa5ee", purple: "#b991e0",
};
const FONT = "Helvetica, Arial, sans-serif";
const NARROW = 520;
const TICKS = {
  year: "{yyyy}", month: "{MMM} {yyyy}", day: "{d} {MMM}", hour: "{HH}:{mm}", minute: "{HH}:{mm}",
  second: "{HH}:{mm}:{ss}", millisecond: "{ss}.{SSS}", none: "{HH}:{mm}:{ss}",
};

const figure = (value) => Number(value).toLocaleString("en", { maximumSignificantDigits: 3 });
const moment = (ms) => new Date(ms).toISOString().slice(0, 19).replace("T", " ");

// A node and never HTML, since a line may hold a job's name.
function tip(lines) {
  const node = document.createElement("div");
  node.style.whiteSpace = "pre-line";
  node.textContent = lines.join("\n");
  return node;
}

function axis(colours, more = {}) {
  return {
    type: "value",
    ...more,
    nameTextStyle: { color: colours.soft, ...more.nameTextStyle },
    axisLabel: { color: colours.soft, hideOverlap: true, ...more.axisLabel },
    axisLine: { lineStyle: { color: colours.rule }, ...more.axisLine },
    axisTick: { show: false },
    splitLine: { lineStyle: { color: colours.rule }, ...more.splitLine },
  };
}

const upward = (colours, name, more) =>
  axis(colours, { name, nameGap: 12, nameTextStyle: { align: "left" }, splitNumber: 4, ...more });

const across = (name) => ({ name, nameLocation: "middle", nameGap: 26 });

const timeAxis = (colours, chart, width, more) =>
  axis(colours, {
    type: "time", ...across(`Time (${chart.zone})`), splitNumber: width < NARROW ? 3 : 7,
    axisLabel: { formatter: TICKS }, splitLine: { show: false }, ...more,
  });

const line = (name, data, color, more) => ({
  type: "line", name, data, color, showSymbol: false, lineStyle: { width: 1.5 },
  emphasis: { disabled: true }, ...more,
});

const overTime = (unit) => ({
  trigger: "axis",
  formatter: (items) =>
    tip([
      moment(items[0].value[0]),
      ...items.filter((item) => item.value[1] !== null).map((item) => `${item.seriesName}: ${figure(item.value[1])} ${unit}`),
    ]),
});

const lengthOf = (points) => points[points.length - 1][0] - points[0][0];

// Pieces of one line, with a gap after each.
const broken = (pieces) => pieces.flatMap((piece) => [...piece, [piece[piece.length - 1][0], null]]);

const KINDS = {
  grid(chart, colours, width) {
    const windows = [[chart.atOnce, colours.orange], [chart.run, colours.green]].filter(([shown]) => shown);
    const series = [line("Intensity", chart.curve, colours.curve, { step: "end" })];
    if (chart.forecast) {
      const lineStyle = { width: 1.5, type: "dashed" };
      series.push(line("Forecast at submission", chart.forecast, colours.blue, { step: "end", lineStyle }));
    }
    for (const [{ name, pieces, mark }, color] of windows) {
      const filled = { step: "end", lineStyle: { width: 2.5 }, areaStyle: { opacity: 0.3 } };
      // A dot keeps a run in sight that is too brief for the axis.
      const brief = pieces.every((piece) => lengthOf(piece) < 0.02 * lengthOf(chart.curve));
      const markPoint = { symbol: "circle", symbolSize: 8, silent: true, label: { show: false }, data: brief ? [{ coord: mark }] : [] };
      series.push(line(name, broken(pieces), color, { ...filled, markPoint }));
    }
    return {
      height: 300, series, legend: series.map(({ name }) => name),
      xAxis: timeAxis(colours, chart, width), yAxis: upward(colours, "g CO2/kWh"),
      tooltip: { ...overTime("g/kWh"), formatter: (items) => tip([moment(items[0].value[0]), `${figure(items[0].value[1])} g/kWh`]) },
    };
  },

  power(chart, colours, width) {
    const colour = { GPU: colours.green, CPU: colours.blue, RAM: colours.purple };
    const stacked = { step: "end", stack: "all", lineStyle: { width: 0 }, areaStyle: { opacity: 0.8 } };
    return {
      height: 260, legend: chart.names, tooltip: overTime("W"),
      series: chart.names.map((name, at) => line(name, chart.rows.map((row) => [row[0], row[at + 1]]), colour[name], stacked)),
      xAxis: timeAxis(colours, chart, width), yAxis: upward(colours, "W"),
    };
  },

  against(chart, colours, width) {
    const ends = chart.rows.flatMap((row) => [row.actual, ...(row.range || [])]);
    const reach = Math.max(10, ...ends.map((end) => 1.15 * Math.abs(end - 100)));
    const step = [5, 10, 25, 50, 100].find((size) => reach / size <= (width < NARROW ? 2 : 4));
    const span = step ? Math.ceil(reach / step) * step : reach;
    const ranges = chart.rows.filter((row) => row.range).map((row) => row.range.map((end) => [end, row.label]));
    const label = { show: true, position: "top", color: colours.text, formatter: (item) => chart.rows[item.dataIndex].text };
    const series = [
      ...ranges.map((ends) => line("Predicted range", ends, colours.blue, { lineStyle: { width: 12, opacity: 0.3 }, itemStyle: { opacity: 0.3 } })),
      { type: "scatter", name: "Predicted", z: 4, color: colours.blue, symbol: "rect", symbolSize: [3, 18], data: chart.rows.map((row) => [100, row.label]) },
      { type: "scatter", name: "Actual", z: 5, color: colours.green, symbolSize: 12, itemStyle: { opacity: 1 }, label, data: chart.rows.map((row) => [row.actual, row.label]) },
    ];
    return {
      height: 100 + 42 * chart.rows.length, series, legend: [...new Set(series.map(({ name }) => name))], tooltip: { show: false },
      xAxis: axis(colours, {
        ...across("As a share of the prediction"), min: Math.max(0, 100 - span), max: step && 100 + span, interval: step,
        axisLabel: { formatter: "{value}%" },
      }),
      yAxis: axis(colours, { type: "category", inverse: true, data: chart.rows.map((row) => row.label), axisLine: { show: false }, axisLabel: { color: colours.text } }),
    };
  },

  bars(chart, colours) {
    const several = chart.series.length > 1;
    const fills = several ? [colours.curve, colours.green] : [colours.green];
    return {
      height: 230, legend: several ? chart.series.map(({ name }) => name) : [],
      series: chart.series.map(({ name, values }, at) => ({ type: "bar", name, data: values, color: fills[at], barMaxWidth: 36, barGap: "10%" })),
      xAxis: axis(colours, { type: "category", data: chart.labels, ...across(chart.across) }),
      yAxis: upward(colours, chart.unit),
      tooltip: { trigger: "axis", formatter: (items) => tip([items[0].name, ...items.map((item) => `${item.seriesName}: ${figure(item.value)} ${chart.unit}`)]) },
    };
  },

  cumulative(chart, colours, width) {
    const colour = chart.points[chart.points.length - 1][1] < 0 ? colours.orange : colours.green;
    return {
      height: 230, legend: [], tooltip: overTime(chart.unit),
      series: [line("Saved", chart.points, colour, { step: "end", lineStyle: { width: 2 }, areaStyle: { opacity: 0.15 } })],
      xAxis: timeAxis(colours, chart, width), yAxis: upward(colours, chart.unit),
    };
  },

  diagonal(chart, colours) {
    const values = chart.points.flatMap((point) => point.slice(0, 2));
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const size = 10 ** Math.floor(Math.log10(high));
    const interval = size * [0.25, 0.5, 1, 2, 2.5].find((share) => (share * size) * 5 > high * 1.02 || share === 2.5);
    const scale = high / low > 50
      ? { type: "log", min: 10 ** Math.floor(Math.log10(low)), max: 10 * size }
      : { min: 0, max: Math.ceil((high * 1.02) / interval) * interval, interval };
    const many = chart.points.length > 200;
    const groups = [["In range", true, colours.green, "circle"], ["Outside", false, colours.orange, "diamond"], ["No range", null, colours.blue, "circle"]];
    const dots = groups
      .map(([name, held, color, symbol]) => ({
        type: "scatter", name, color, symbol, symbolSize: many ? 4 : 8, itemStyle: { opacity: many ? 0.5 : 0.8 },
        data: chart.points.filter((point) => point[3] === held).map((point) => ({ value: point.slice(0, 2), name: point[2] })),
      }))
      .filter(({ data }) => data.length);
    const ideal = line("Exact", [[scale.min, scale.min], [scale.max, scale.max]], colours.soft, { silent: true, lineStyle: { width: 1, type: "dashed" } });
    const axisLabel = { formatter: figure };
    return {
      height: 310, paperWidth: 310, series: [ideal, ...dots], legend: dots.map(({ name }) => name),
      xAxis: axis(colours, { ...scale, ...across(`Predicted ${chart.name} (${chart.unit})`), axisLabel }),
      yAxis: upward(colours, `Actual ${chart.name} (${chart.unit})`, { ...scale, axisLabel }),
      tooltip: { formatter: (item) => tip([item.name, `Predicted ${figure(item.value[0])} ${chart.unit}`, `Actual ${figure(item.value[1])} ${chart.unit}`]) },
    };
  },

  timeline(chart, colours, width) {
    const [min, max] = chart.span;
    const narrow = width < NARROW;
    const left = narrow ? 84 : 140;
    const inks = [colours.curve, colours.purple, colours.blue, colours.text];
    const now = (show) => ({
      silent: true, symbol: "none", lineStyle: { color: colours.soft }, data: chart.now ? [{ xAxis: chart.now }] : [],
      label: { show, position: "start", distance: 3, formatter: "now", color: colours.soft },
    });
    const curves = chart.curves.map(({ name, points }, at) =>
      line(name, points, inks[at], { step: "end", areaStyle: { opacity: chart.curves.length > 1 ? 0 : 0.12 }, markLine: at ? undefined : now(true) }));
    const least = (3 * (max - min)) / (width - left); // three pixels, so that a brief job shows
    const lanes = [["Waiting", "waited", colours.orange, 1], ["Ran", "ran", colours.green, 11], ["Planned", "planned", colours.blue, 11]]
      .flatMap(([name, key, color, thickness]) => chart.lanes.flatMap((lane, at) => lane[key].map(([start, end]) =>
        line(name, [[start, at], [thickness > 1 ? Math.max(end, start + least) : end, at]], color, {
          xAxisIndex: 1, yAxisIndex: 1, lineStyle: { width: thickness, type: thickness > 1 ? "solid" : "dotted" }, tooltip: { show: false },
        }))));
    lanes[0].markLine = now(false);
    const legend = [...new Set([...curves, ...lanes].map(({ name }) => name))];
    const top = 20 * rowsFor(legend, width) + 30;
    const rows = 20 * chart.lanes.length;
    return {
      height: top + 183 + rows, series: [...curves, ...lanes], legend,
      grid: [{ left, right: 16, top, height: 120, outerBoundsMode: "none" }, { left, right: 16, top: top + 138, height: rows, outerBoundsMode: "none" }],
      xAxis: [timeAxis(colours, chart, width, { min, max, name: "", axisLabel: { show: false }, splitLine: { show: true } }), timeAxis(colours, chart, width, { min, max, gridIndex: 1, splitLine: { show: true } })],
      yAxis: [
        upward(colours, "g CO2/kWh", { splitNumber: 3 }),
        axis(colours, {
          type: "category", gridIndex: 1, inverse: true, data: chart.lanes.map((lane) => lane.label), axisLine: { show: false },
          axisLabel: { interval: 0, hideOverlap: false, color: colours.text, width: left - 10, overflow: "truncate" },
        }),
      ],
      tooltip: overTime("g/kWh"),
    };
  },
};

function rowsFor(legend, width) {
  let [rows, room] = [0, 0];
  for (const needed of legend.map((name) => 6.2 * name.length + 26)) {
    if (needed > room) [rows, room] = [rows + 1, width];
    room -= needed;
  }
  return rows;
}

function option(chart, colours, width) {
  const { height, paperWidth, legend, tooltip, ...parts } = KINDS[chart.kind](chart, colours, width);
  const legendRows = rowsFor(legend, width);
  return {
    height, paperWidth,
    settings: {
      animation: false, useUTC: true, textStyle: { fontFamily: FONT },
      legend: { data: legend, show: legend.length > 0, top: 0, left: 0, padding: 0, icon: "roundRect", itemWidth: 11, itemHeight: 11, selectedMode: false, textStyle: { color: colours.text } },
      grid: { left: 4, right: 16, top: 20 * legendRows + (parts.yAxis.name ? 26 : 8), bottom: 8, outerBoundsMode: "same", outerBoundsContain: "all" },
      tooltip: { confine: true, backgroundColor: colours.card, borderColor: colours.rule, textStyle: { color: colours.text, fontSize: 12 }, ...tooltip },
      ...parts,
    },
  };
}

function forPaper(chart) {
  const width = option(chart, LIGHT, 720).paperWidth || 720;
  const { height, settings } = option(chart, LIGHT, width);
  const drawing = echarts.init(null, null, { renderer: "svg", ssr: true, width, height });
  drawing.setOption({ ...settings, backgroundColor: LIGHT.card });
  const svg = drawing.renderToSVGString();
  drawing.dispose();
  return `data:image/svg+xml;charset=utf-8,${encodeURIComponent(svg)}`;
}

const charts = JSON.parse(document.getElementById("charts").textContent);
const dark = matchMedia("(prefers-color-scheme: dark)");

for (const holder of document.querySelectorAll("figure")) {
  const chart = charts[holder.dataset.chart];
  const screen = holder.querySelector(".screen");
  const paper = holder.querySelector(".paper");
  let drawing, drawnAs;
  const draw = () => {
    const width = screen.clientWidth;
    if (!width || drawnAs === `${width} ${dark.matches}`) return;
    drawnAs = `${width} ${dark.matches}`;
    const { height, settings } = option(chart, dark.matches ? DARK : LIGHT, width);
    drawing?.dispose();
    drawing = echarts.init(screen, null, { renderer: "svg", width, height });
    drawing.setOption(settings);
  };
  draw();
  dark.addEventListener("change", draw);
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(screen);
  paper.src = forPaper(chart);
  holder.querySelector("button").addEventListener("click", () => {
    const download = `${chart.title.toLowerCase().replace(/[^a-z0-9]+/g, "-")}.svg`;
    Object.assign(document.createElement("a"), { href: paper.src, download }).click();
  });
}
