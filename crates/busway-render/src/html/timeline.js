"use strict";
const figure = document.getElementById("timeline");
const whole = Math.max(1, Number(figure.dataset.span));
const labels = [...figure.querySelectorAll("li")].map((item) => item.textContent);
// Four numbers for each span: start, length, idle time and label.
const lanes = [...figure.querySelectorAll("canvas")].map((canvas) => {
  const spans = Float64Array.from(canvas.dataset.spans.split(","));
  for (let at = 4; at < spans.length; at += 4) spans[at] += spans[at - 4];
  return { canvas, spans };
});
let from = 0;
let width = whole;

function time(value, resolution = value / 100) {
  const units = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]];
  const [scale, unit] = units.find(([scale]) => value >= scale) ?? [1, "ns"];
  const digits = Math.ceil(Math.log10(scale / Math.max(1, resolution)));
  return `${(value / scale).toFixed(Math.max(0, digits))} ${unit}`;
}

// A column is as tall as the share of its time that the lane was busy.
function drawLane({ canvas, spans }) {
  const columns = (canvas.width = Math.max(1, Math.round(canvas.clientWidth * devicePixelRatio)));
  const busy = new Float32Array(columns);
  for (let at = 0; at < spans.length && spans[at] < from + width; at += 4) {
    const left = ((spans[at] - from) / width) * columns;
    const right = Math.min(columns, left + (spans[at + 1] / width) * columns);
    const share = 1 - spans[at + 2] / Math.max(1, spans[at + 1]);
    for (let x = Math.max(0, Math.floor(left)); x < right; x++) {
      busy[x] += share * (Math.min(right, x + 1) - Math.max(left, x));
    }
  }
  const pen = canvas.getContext("2d");
  pen.fillStyle = getComputedStyle(canvas).color;
  busy.forEach((share, x) => {
    if (share > 0) pen.fillRect(x, canvas.height, 1, -canvas.height * Math.max(0.15, share));
  });
}

function draw() {
  lanes.forEach(drawLane);
  figure.querySelectorAll(".axis small").forEach((tick, index) => {
    tick.textContent = time(from + (width * index) / 4, width / 100);
  });
}

// Scales the view about a point, and moves it. Both are given as shares of the view.
function move(factor, about, shift) {
  const scaled = Math.min(whole, Math.max(100, width * factor));
  from = Math.max(0, Math.min(whole - scaled, from + about * (width - scaled) + shift * width));
  width = scaled;
  draw();
}

function describe({ canvas, spans }, x) {
  const [now, slack] = [from + (width * x) / canvas.clientWidth, width / canvas.clientWidth];
  for (let at = 0; at < spans.length && spans[at] <= now + slack; at += 4) {
    if (spans[at] + spans[at + 1] >= now - slack) {
      return `${labels[spans[at + 3]]}: ${time(spans[at + 1])}, at ${time(spans[at], slack)}`;
    }
  }
  return "";
}

const keys = { "+": [0.5, 0.5, 0], "-": [2, 0.5, 0], ArrowLeft: [1, 0, -0.2], ArrowRight: [1, 0, 0.2] };
for (const lane of lanes) {
  const { canvas } = lane;
  canvas.onwheel = (event) => {
    event.preventDefault();
    move(1.25 ** Math.sign(event.deltaY), event.offsetX / canvas.clientWidth, 0);
  };
  canvas.onpointermove = (event) => {
    if (event.buttons) move(1, 0, -event.movementX / canvas.clientWidth);
    else figure.querySelector("output").textContent = describe(lane, event.offsetX);
  };
  canvas.onkeydown = (event) => event.key in keys && move(...keys[event.key]);
  canvas.ondblclick = () => move(Infinity, 0, 0);
}
for (const button of figure.querySelectorAll("button")) {
  const [start, end] = button.dataset.view.split(",").map(Number);
  button.onclick = () => {
    [from, width] = [start, Math.max(100, end - start)];
    draw();
  };
}

// The findings come after this script, and each has a hidden row in the same order.
addEventListener("DOMContentLoaded", () => {
  const rows = [...figure.querySelectorAll(".chosen")];
  document.querySelectorAll(".finding").forEach((finding, index) => {
    const button = finding.appendChild(document.createElement("button"));
    button.textContent = "Show on the timeline";
    button.onclick = () => {
      rows.forEach((row, other) => (row.hidden = other !== index));
      draw();
      figure.scrollIntoView({ block: "nearest" });
    };
  });
});
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
draw();
