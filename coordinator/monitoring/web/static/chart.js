// An SVG line chart over rounds. It displays the values of the round under the pointer, or of the last round.

const MARGIN = { left: 52, right: 10, top: 10, bottom: 22 };

function appendElement(parent, tag, attributes = {}, text = "") {
  const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = parent.appendChild(document.createElementNS(namespace, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// Returns the smallest of 1, 2, 5, 10, 20, ... that divides `span` into at most `maxIntervals` intervals.
function computeTickStep(span, maxIntervals) {
  const unit = 10 ** Math.floor(Math.log10(span / maxIntervals));
  return [1, 2, 5, 10].map((factor) => factor * unit).find((step) => span / step <= maxIntervals) ?? 10 * unit;
}

function computeValueTicks(values, includeZero) {
  const max = Math.max(...values);
  const min = Math.min(...values, includeZero ? 0 : max);
  const step = computeTickStep(Math.max(max - min, Math.abs(max) / 25) || 1, 4);
  const firstIndex = Math.floor(min / step);
  const tickCount = Math.max(2, Math.ceil(max / step) - firstIndex + 1);
  return Array.from({ length: tickCount }, (_, index) => (firstIndex + index) * step);
}

export class Chart {
  constructor(figure) {
    const caption = appendElement(figure, "figcaption");
    this.title = appendElement(caption, "h2");
    this.subtitle = appendElement(caption, "span");
    this.valueLabels = appendElement(figure, "p", { class: "values" });
    this.svg = appendElement(figure, "svg", { role: "img" });
    for (const eventType of ["pointermove", "pointerdown", "pointerleave"]) {
      this.svg.addEventListener(eventType, (event) => {
        const offsetX = event.clientX - this.svg.getBoundingClientRect().left;
        this.pointerX = eventType === "pointerleave" ? undefined : offsetX;
        this.draw();
      });
    }
    new ResizeObserver(() => this.draw()).observe(figure);
  }

  setData(data) {
    this.data = data;
    this.title.textContent = data.title;
    this.svg.setAttribute("aria-label", `${data.title} by round`);
    this.draw();
  }

  draw() {
    if (!this.data) return;
    const { rounds, series, format, includeZero, subtitle } = this.data;
    const { svg, valueLabels } = this;
    const { width, height } = svg.getBoundingClientRect();
    svg.replaceChildren();
    valueLabels.replaceChildren();
    const finiteValues = series.flatMap(({ values }) => values).filter(Number.isFinite);
    if (!finiteValues.length) {
      this.subtitle.textContent = subtitle;
      const placeholder = rounds.length ? "not reported" : "no round has finished yet";
      appendElement(svg, "text", { x: width / 2, y: height / 3, "text-anchor": "middle" }, placeholder);
      return;
    }

    const ticks = computeValueTicks(finiteValues, includeZero);
    const [firstRound, lastRound] = [rounds[0], rounds.at(-1)];
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const roundSpan = lastRound - firstRound;
    const x = (round) => MARGIN.left + (roundSpan > 0 ? (round - firstRound) / roundSpan : 0.5) * (right - MARGIN.left);
    const y = (value) => bottom - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (bottom - MARGIN.top);
    for (const tick of ticks) {
      appendElement(svg, "line", { x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) });
      appendElement(svg, "text", { x: MARGIN.left - 8, y: y(tick) + 4, "text-anchor": "end" }, format(tick));
    }
    const step = computeTickStep(Math.max(roundSpan, 6), 6);
    for (let round = Math.ceil(firstRound / step) * step; round <= lastRound; round += step) {
      appendElement(svg, "text", { x: x(round), y: height - 4, "text-anchor": "middle" }, round);
    }

    const distances = rounds.map((round) => Math.abs(x(round) - (this.pointerX ?? width)));
    const selectedIndex = distances.indexOf(Math.min(...distances));
    this.subtitle.textContent = `${subtitle}, round ${rounds[selectedIndex]}`;
    series.forEach(({ name, values }, seriesIndex) => {
      const attributes = { class: `series-${seriesIndex}` };
      const points = rounds.flatMap((round, i) => (Number.isFinite(values[i]) ? [`${x(round)},${y(values[i])}`] : []));
      appendElement(svg, "polyline", { ...attributes, points: points.join(" ") });
      if (!Number.isFinite(values[selectedIndex])) return;
      const center = { cx: x(rounds[selectedIndex]), cy: y(values[selectedIndex]) };
      appendElement(svg, "circle", { ...attributes, ...center, r: 3.5 });
      const valueLabel = appendElement(valueLabels, "span", {}, format(values[selectedIndex]));
      if (name) appendElement(valueLabel, "small", attributes, name);
    });
  }
}
