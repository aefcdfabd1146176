// The episode explorer. report/explorer.py and report/frame_pack.py write what this reads.
"use strict";
const ARRAYS = { bool: Uint8Array, uint8: Uint8Array, int32: Int32Array, float32: Float32Array, float64: Float64Array };
const PLAY_MS = 50;
const KEY_STEPS = { ArrowLeft: -1, ArrowRight: 1 };
const AXIS = { left: 56, right: 10, top: 8, bottom: 22 };
const paint = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

async function inflate(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

async function unpackChunk({ width, height, chunks }, index) {
  const data = new DataView(await inflate(chunks[index]));
  const images = [];
  let pixels = new Uint32Array(width * height);
  for (let at = 0; at < data.byteLength; ) {
    const mask = at;
    at += Math.ceil(pixels.length / 8);
    pixels = pixels.slice();
    for (let pixel = 0; pixel < pixels.length; pixel++) {
      if ((data.getUint8(mask + (pixel >> 3)) >> (pixel & 7)) & 1) {
        pixels[pixel] = data.getUint32(at, true);
        at += 4;
      }
    }
    images.push(new ImageData(new Uint8ClampedArray(pixels.buffer), width, height));
  }
  return images;
}

function extent(...columns) {
  let low = Infinity, high = -Infinity;
  for (const column of columns) for (const value of column) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return low < high ? [low, high] : low === high ? [low - 1, high + 1] : [0, 1];
}

function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least), power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  const found = [];
  for (let i = Math.ceil(low / gap); i * gap <= high; i++) found.push(+(i * gap).toPrecision(10));
  return found;
}

function drawBars(svg, heights) {
  svg.setAttribute("viewBox", `0 -255 ${heights.length} 255`);
  svg.firstChild.setAttribute("d", `M0 0${Array.from(heights, (height) => `V${-height}h1`).join("")}V0z`);
}

function drawMeter(bar, start, length) {
  Object.assign(bar.style, { left: `${100 * (start + Math.min(length, 0))}%`, width: `${100 * Math.abs(length)}%` });
}

class Explorer {
  constructor(root) {
    this.root = root;
    this.part = (name) => root.querySelector(`[data-part="${name}"]`);
    this.episodes = JSON.parse(this.part("data").textContent);
    this.rows = [...root.querySelectorAll("tbody tr")];
    this.slider = this.part("slider");
    this.trace = this.part("trace");
    this.slider.oninput = () => this.goTo(this.slider.valueAsNumber);
    this.part("episode").onchange = (event) => this.open(event.target.selectedIndex, 0);
    this.part("back").onclick = () => this.jump(this.at - 1);
    this.part("forward").onclick = () => this.jump(this.at + 1);
    this.part("play").onclick = () => this.play(!this.timer);
    this.part("largest")?.addEventListener("click", ({ target: { dataset } }) => this.open(+dataset.place, +dataset.step));
    this.trace.onpointerdown = this.trace.onpointermove = (event) => this.drag(event);
    this.trace.onmousedown = (event) => event.preventDefault(); // the slider keeps the focus
    root.onkeydown = (event) => this.press(event);
    // Not on every step, since a browser limits how often the history may change.
    for (const kind of ["change", "click", "keyup", "pointerup"]) root.addEventListener(kind, () => this.remember());
    const redraw = () => this.columns && this.drawTrace();
    new ResizeObserver(redraw).observe(this.trace);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
    const [place, step] = history.state?.[root.id] ?? [];
    if (this.episodes[place]) this.open(place, step);
    else this.open(0, 0);
  }

  // Back and reload then bring the reader to the same episode and step.
  remember() {
    const where = [this.place, this.step];
    if (`${history.state?.[this.root.id]}` !== `${where}`) history.replaceState({ ...history.state, [this.root.id]: where }, "");
  }

  async open(place, step) {
    this.play(false);
    Object.assign(this, { place, step });
    this.part("episode").selectedIndex = place;
    const episode = this.episodes[place], columns = {};
    for (const [name, { type, data }] of Object.entries(episode.columns)) {
      columns[name] = new ARRAYS[type](await inflate(data));
    }
    if (place !== this.place) return;
    const actions = this.rows.length;
    columns.advantage = columns.q?.map((q, i) => q - columns.value[Math.floor(i / actions)]);
    Object.assign(this, { episode, columns, chunk: null, last: columns.step.at(-1), at: 0 });
    // Bars keep one scale, which only an extreme state widens: it would flatten all the others.
    this.reach = columns.advantage?.map(Math.abs).sort()[Math.floor(columns.q.length * 0.99)] || 1;
    this.places = Math.min(Math.max(3 - Math.floor(Math.log10(this.reach)), 1), 7);
    this.range = extent(columns.value, columns.realised);
    this.slider.max = this.last;
    for (const control of this.root.querySelectorAll(":disabled")) control.disabled = false;
    this.part("unknown").textContent = episode.unknownReturns;
    this.part("frame").hidden = !episode.frames;
    this.part("note").textContent = episode.problem ? `No frames. ${episode.problem}` :
      episode.frames ? "Frames were made again from the seed and the actions, which gave the stored hash." :
      "This environment draws no frames.";
    this.part("kept").hidden = columns.step.length > this.last;
    this.part("share").textContent = `${columns.step.length.toLocaleString("en")} of the episode's ${(this.last + 1).toLocaleString("en")}`;
    const info = Object.entries(episode.info).map(([key, value]) => `${key} = ${+value.toPrecision(6)}`);
    this.part("info").textContent = info.length ? `At the episode's end, info had ${info.join(", ")}.` : "";
    if (columns.bars) this.part("scale").textContent = `Return, ${episode.returnRange.map((end) => +end.toPrecision(3)).join(" to ")}`;
    const jumps = episode.jumps.filter(({ kind }) => kind !== "overestimate" || !this.part("largest"));
    this.part("jumps").replaceChildren(...jumps.map(({ label, step }, at) => {
      const button = document.createElement("button");
      button.textContent = jumps[at - 1]?.label === label ? `and ${step}` : `${label}: step ${step}`;
      button.title = label;
      button.onclick = () => this.jump(columns.step.indexOf(step));
      return button;
    }));
    await this.show(columns.step.indexOf(step));
  }

  jump(at) {
    this.play(false);
    this.show(at);
  }

  press(event) {
    const modified = event.altKey || event.ctrlKey || event.metaKey;
    if (!KEY_STEPS[event.key] || modified || !this.columns) return;
    event.preventDefault();
    this.jump(this.at + KEY_STEPS[event.key]);
  }

  play(on) {
    clearInterval(this.timer);
    const atEnd = () => this.columns.step[this.at] === this.last;
    if (on && atEnd()) this.show(0);
    const advance = () => {
      if (atEnd()) this.play(false);
      else this.show(this.at + 1);
      if (!this.timer || this.at % 20 === 0) this.remember();
    };
    this.timer = on ? setInterval(advance, PLAY_MS) : null;
    this.part("play").textContent = on ? "Pause" : "Play";
  }

  drag(event) {
    if (!event.buttons || !this.columns) return;
    this.slider.focus({ preventScroll: true });
    this.trace.setPointerCapture(event.pointerId);
    const width = this.trace.clientWidth - AXIS.left - AXIS.right;
    const share = Math.min(Math.max((event.offsetX - AXIS.left) / width, 0), 1);
    this.goTo(Math.round(share * this.last));
  }

  // A step that was not kept gives way to the next kept one in the direction of travel.
  goTo(wanted) {
    const steps = this.columns.step;
    const forward = wanted > steps[this.at];
    this.jump(forward ? steps.findIndex((step) => step >= wanted) : steps.findLastIndex((step) => step <= wanted));
  }

  async show(wanted) {
    const { episode } = this, { frames } = episode;
    const at = (this.at = Math.min(Math.max(wanted, 0), this.columns.step.length - 1));
    this.slider.value = this.step = this.columns.step[at];
    if (frames) {
      const index = Math.floor(at / frames.perChunk);
      if (this.chunk?.index !== index) this.chunk = { index, images: unpackChunk(frames, index) };
      const images = await this.chunk.images;
      if (at !== this.at || episode !== this.episode) return; // a later request has overtaken this
      const canvas = Object.assign(this.part("frame"), { width: frames.width, height: frames.height });
      canvas.classList.toggle("blocky", frames.width < 300);
      canvas.getContext("2d").putImageData(images[at % frames.perChunk], 0, 0);
    }
    this.showNumbers(at);
    this.showActions(at);
    this.drawTrace();
    Object.assign(this.root.dataset, { episode: episode.episode, step: this.columns.step[at] });
  }

  put(cell, value, text = value.toFixed(this.places)) {
    cell.textContent = Number.isNaN(value) ? "\u2013" : text;
    cell.title = value;
  }

  showNumbers(at) {
    for (const name of ["value", "realised"]) this.put(this.part(name), this.columns[name][at]);
    for (const name of ["step", "reward", "score"]) {
      const value = this.columns[name][at];
      this.put(this.part(name), value, Math.abs(value) < 1e4 ? +value.toPrecision(5) : Math.round(value));
    }
  }

  showActions(at) {
    const { columns, rows } = this;
    const ofState = (column, each = 1) => column?.subarray(at * rows.length * each, (at + 1) * rows.length * each);
    const [advantage, policy, allowed] = [columns.advantage, columns.policy, columns.allowed].map((column) => ofState(column));
    const liked = (ofState(columns.q) ?? policy).map((value, action) => (allowed?.[action] === 0 ? -Infinity : value));
    const greedy = liked.indexOf(Math.max(...liked));
    const reach = advantage && Math.max(this.reach, ...advantage.map(Math.abs));
    const bars = columns.bars && columns.bars.length / columns.step.length / rows.length;
    if (advantage && !bars) this.part("scale").textContent = `V \u00b1 ${+reach.toPrecision(2)}`;
    rows.forEach((row, action) => {
      for (const cell of row.querySelectorAll("[data-column]")) {
        const { column } = cell.dataset, value = ofState(columns[column])[action];
        this.put(cell, value, column === "policy" ? value.toFixed(3) : undefined);
      }
      if (bars) drawBars(row.querySelector("svg"), ofState(columns.bars, bars).subarray(action * bars, (action + 1) * bars));
      else if (advantage) drawMeter(row.querySelector(".meter i"), 0.5, advantage[action] / reach / 2);
      else drawMeter(row.querySelector(".meter i"), 0, policy[action]);
      row.classList.toggle("greedy", action === greedy);
      row.classList.toggle("executed", action === columns.action[at]);
      row.classList.toggle("masked", allowed?.[action] === 0);
    });
  }

  drawTrace() {
    const { trace, columns, at } = this, { clientWidth: width, clientHeight: height } = trace;
    Object.assign(trace, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = trace.getContext("2d"), [low, high] = this.range, floor = height - AXIS.bottom;
    const x = (step) => AXIS.left + (step / (this.last || 1)) * (width - AXIS.left - AXIS.right);
    const y = (value) => floor - 6 - ((value - low) / (high - low)) * (floor - 6 - AXIS.top);
    const stroke = (colour, lineWidth, points) => {
      Object.assign(pen, { strokeStyle: paint(colour), lineWidth }).beginPath();
      let lifted = true;
      for (const [across, down] of points) {
        (lifted ? pen.moveTo : pen.lineTo).call(pen, across, down);
        lifted = Number.isNaN(down);
      }
      pen.stroke();
    };
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", fillStyle: paint("muted"), lineJoin: "round" });
    pen.textAlign = "right";
    for (const value of ticks(low, high, 7)) {
      stroke("line", 1, [[AXIS.left, y(value)], [width - AXIS.right, y(value)]]);
      pen.fillText(value, AXIS.left - 8, y(value) + 4);
    }
    pen.textAlign = "center";
    for (const step of ticks(0, this.last, width / 110, 1)) {
      pen.fillText(step, Math.min(x(step), width - 20), height - 5);
    }
    for (const step of this.episode.livesLost) stroke("red", 2, [[x(step), floor], [x(step), floor - 12]]);
    const lines = [["green", columns.realised], ["blue", columns.value]];
    for (const [colour, values] of lines) {
      stroke(colour, 1.3, Array.from(values, (value, i) => [x(columns.step[i]), y(value)]));
    }
    const here = x(columns.step[at]);
    stroke("ink", 1, [[here, 0], [here, floor]]);
    for (const [colour, values] of lines) {
      Object.assign(pen, { fillStyle: paint(colour) }).beginPath();
      pen.arc(here, y(values[at]), 4.5, 0, 2 * Math.PI);
      pen.fill();
    }
  }
}

document.querySelectorAll(".explorer").forEach((root) => new Explorer(root));
