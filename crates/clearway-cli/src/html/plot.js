// A canvas with a horizontal axis that zooms and pans, by mouse, touch or keyboard.

const AXIS_HEIGHT = 24;
const ZOOM_HINT = "Drag to zoom, shift-drag to pan, double-click to reset. Ctrl-scroll, +, − and the arrow keys work too.";

/** About `most` round values in a range, each with its label. Without `units` they are whole numbers. */
function ticks(from, to, most, units) {
  const [unit, scale] = units ? unitOf(units, to) : ["", 1];
  const rough = Math.max((to - from) / Math.max(most, 1), 1) / scale;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough * 0.999);
  const decimals = Math.max(0, -Math.floor(Math.log10(step) + 1e-9));
  const first = Math.ceil(from / scale / step);
  const length = Math.min(Math.floor(to / scale / step) - first + 1, 2 * most + 2);
  return Array.from({ length }, (_, at) => (first + at) * step)
    .map((value) => [value * scale, units ? `${value.toFixed(decimals)} ${unit}` : count(value)]);
}

/**
 * `draw(context, plot)` paints the area right of `left` and above the axis, and may write labels beside it.
 * `describe(value, y, plot)` gives the tooltip's lines.
 */
class Plot {
  constructor({ name, left, height, start = 0, end, units, draw, describe }) {
    Object.assign(this, { left, height, draw, describe });
    this.canvas = el("canvas", { tabindex: 0, role: "img", "aria-label": name, onrepaint: () => this.paint() });
    this.canvas.style.height = `${height + AXIS_HEIGHT}px`;
    this.cursor = el("div", { class: "cursor", hidden: "" });
    this.cursor.style.height = `${height}px`;
    this.resetButton = el("button", { onclick: () => this.reset() }, "Reset zoom");
    this.node = el("div", { class: "plot" }, this.canvas, this.cursor);
    this.listen();
    this.setAxis(start, end, units);
    new ResizeObserver(() => this.paint()).observe(this.node);
  }

  setAxis(start, end, units) {
    Object.assign(this, { start, end: Math.max(end, start + 1), units });
    this.reset();
  }

  reset() {
    this.show(this.start, this.end);
  }

  show(from, to) {
    // A narrower range would run out of the digits of its numbers.
    const span = Math.min(Math.max(to - from, 8, this.end * 1e-12), this.end - this.start);
    this.from = Math.min(Math.max(from, this.start), this.end - span);
    this.to = this.from + span;
    this.resetButton.disabled = span === this.end - this.start;
    this.frame ??= requestAnimationFrame(() => this.paint());
  }

  zoom(factor, centre = (this.from + this.to) / 2) {
    this.show(centre - (centre - this.from) * factor, centre + (this.to - centre) * factor);
  }

  pan(pixels) {
    this.show(this.from + pixels * this.perPixel, this.to + pixels * this.perPixel);
  }

  get perPixel() {
    return (this.to - this.from) / this.width;
  }

  x(value) {
    return this.left + (value - this.from) / this.perPixel;
  }

  value(x) {
    return this.from + (x - this.left) * this.perPixel;
  }

  listen() {
    const on = (name, listener) => this.canvas.addEventListener(name, listener, { passive: false });
    const inside = (event) => Math.min(Math.max(event.offsetX, this.left), this.left + this.width);
    let anchor = null;
    const leave = () => {
      anchor = null;
      this.cursor.hidden = tip.hidden = true;
    };
    on("pointerdown", (event) => {
      if (event.button !== 0) return;
      anchor = inside(event);
      this.canvas.setPointerCapture(event.pointerId);
    });
    on("pointermove", (event) => {
      const x = inside(event);
      if (anchor !== null && event.shiftKey) {
        this.pan(anchor - x);
        anchor = x;
      }
      this.cursor.hidden = false;
      this.cursor.style.left = `${Math.min(x, anchor ?? x)}px`;
      this.cursor.style.width = `${Math.abs(x - (anchor ?? x))}px`;
      showTip(event, anchor === null && event.offsetX >= this.left && this.describe(this.value(x), event.offsetY, this));
    });
    on("pointerup", (event) => {
      const x = inside(event);
      if (Math.abs(x - (anchor ?? x)) > 4) this.show(this.value(Math.min(x, anchor)), this.value(Math.max(x, anchor)));
      leave();
    });
    on("pointerleave", leave);
    on("pointercancel", leave);
    on("dblclick", () => this.reset());
    on("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(Math.exp(Math.min(Math.max(event.deltaY, -50), 50) / 100), this.value(inside(event)));
    });
    const keys = {
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      ArrowLeft: () => this.pan(-this.width / 4),
      ArrowRight: () => this.pan(this.width / 4),
      Escape: () => this.reset(),
    };
    on("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
      event.preventDefault();
      keys[event.key]();
    });
  }

  paint() {
    this.frame = null;
    const { canvas, left, height } = this;
    const fullWidth = this.node.clientWidth;
    this.width = Math.max(fullWidth - left - 2, 1);
    canvas.width = fullWidth * devicePixelRatio;
    canvas.height = (height + AXIS_HEIGHT) * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `12px ${getComputedStyle(canvas).fontFamily}`;
    context.textBaseline = "middle";
    for (const [value, label] of ticks(this.from, this.to, Math.floor(this.width / 100), this.units)) {
      const [x, half] = [Math.round(this.x(value)), context.measureText(label).width / 2];
      context.fillStyle = colour("rule");
      context.fillRect(x, 0, 1, height + 4);
      context.fillStyle = colour("muted");
      context.fillText(label, Math.min(x - half, fullWidth - 2 * half), height + 15);
    }
    this.draw(context, this);
    Object.assign(canvas.dataset, { from: this.from, to: this.to });
  }

  /** Writes in the margin left of the plot. */
  label(context, text, y, tone = "muted") {
    context.fillStyle = colour(tone);
    context.textAlign = "right";
    context.fillText(text, this.left - 10, y, this.left - 10);
    context.textAlign = "left";
  }
}
