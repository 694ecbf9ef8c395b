// One answer: it records each pass, plays them as they come, and replays them on its slider.

import { asCurl, asPython } from "./code.js";
import { fromTemplate, make } from "./dom.js";
import { NeedsKey, passes } from "./server.js";

// A fast model is shown slower than it ran, but never falls further behind than this.
const PASS_MS = 160;
const LAG_MS = 2500;
const END = "∎";

const isCalm = () => matchMedia("(prefers-reduced-motion: reduce)").matches;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const round = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export class Answer {
  text = "";
  failure = null;
  #tokens = []; // a span for each finished one
  #frames = []; // after each pass: how many tokens were finished, and the canvas that followed them
  #shown = -1;
  #decoder = new TextDecoder(); // a character may lie in several tokens
  #stopper = new AbortController();
  #isOver = false;

  constructor(side, route, body) {
    Object.assign(this, { route, body, stops: side.offer.stop_token_ids });
    this.element = fromTemplate("answer");
    this.slider = this.#part("input");
    this.slider.oninput = () => this.#show(this.slider.valueAsNumber);
    this.#part("h3").textContent = side.brief;
    this.#part(".curl").textContent = asCurl(route, body);
    this.#part(".python").textContent = asPython(route, body);
  }

  async run(onFrame) {
    await Promise.all([this.#receive(), this.#play(onFrame)]);
    this.#part(".replay").hidden = this.#frames.length < 2;
    this.slider.disabled = false;
    this.element.ariaBusy = "false";
  }

  stop() {
    this.#stopper.abort();
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  async #receive() {
    const started = performance.now();
    let firstMs, last;
    try {
      for await (last of passes(this.route, this.body, this.#stopper.signal)) {
        if (last.tokens.length) firstMs ??= performance.now() - started;
        this.#record(last);
      }
    } catch (error) {
      if (!this.#stopper.signal.aborted) this.#fail(error);
    }
    this.#isOver = true;
    this.#frames.push({ finished: this.#tokens.length, slots: [] });
    if (firstMs !== undefined) this.#showFigures(last, firstMs, performance.now() - started);
    else if (!this.failure) this.#part(".figures").textContent = "Stopped";
  }

  #record({ text, tokens, canvas }) {
    this.text += text;
    const steps = Math.max(2, ...tokens.map((own) => own.step));
    this.#tokens.push(...tokens.map((own) => this.#span(own, steps)));
    if (!canvas && !tokens.length) return;
    const slots = canvas && !canvas.finished ? canvas.slots : [];
    // The first step of a block follows one in which all was blank.
    if (!this.#frames.length && canvas) {
      this.#frames.push({ finished: 0, slots: canvas.slots.map(() => ({ token: null, open: true })) });
    }
    this.#frames.push({ finished: this.#tokens.length, slots });
  }

  #span({ id, bytes, logprob, step }, steps) {
    const isEnd = this.stops.includes(id);
    const spelling = this.#decoder.decode(Uint8Array.from(bytes ?? []), { stream: true });
    const confidence = Math.exp(logprob);
    const title = step ? `Step ${step}, confidence ${round(100 * confidence)}%` : "From the template";
    const className = isEnd ? "end" : step ? "token" : "given";
    const [, space, word] = (isEnd ? "" : spelling).match(/^(\s*)(.*)$/s);
    const span = make("span", { className, title }, word);
    span.style.setProperty("--step", (step - 1) / (steps - 1));
    span.style.setProperty("--confidence", 1 - confidence);
    return make("span", {}, space, span);
  }

  async #play(onFrame) {
    let deadline = Infinity;
    while (!this.#isOver || this.#shown < this.#frames.length - 1) {
      const behind = this.#frames.length - 1 - this.#shown;
      if (this.#isOver) deadline = Math.min(deadline, performance.now() + LAG_MS);
      const leftMs = Math.min(LAG_MS, deadline - performance.now());
      const skips = isCalm() || this.#stopper.signal.aborted || leftMs <= 0;
      const eachMs = behind && !skips ? Math.min(PASS_MS, leftMs / behind) : 0;
      if (behind) {
        this.slider.max = this.#lastPass;
        this.#show(this.#shown + (skips ? behind : Math.min(behind, Math.ceil(16 / eachMs))));
        onFrame();
      }
      await pause(Math.max(16, eachMs));
    }
  }

  // The frame that closes the answer repeats the last pass, less any canvas that was cut off.
  get #lastPass() {
    return Math.max(0, this.#frames.length - 1 - this.#isOver);
  }

  #show(index) {
    const isLast = this.#isOver && index >= this.#lastPass;
    const { finished, slots } = this.#frames[(this.#shown = isLast ? this.#frames.length - 1 : index)];
    const done = this.#part(".done");
    for (let count = done.childElementCount; count > finished; count--) done.lastChild.remove();
    done.append(...this.#tokens.slice(done.childElementCount, finished));
    const before = this.#frames[index - 1];
    const wasOpen = (slot) => before?.finished !== finished || (before.slots[slot]?.open ?? true);
    this.#part(".canvas").replaceChildren(...slots.map((own, slot) => this.#slot(own, wasOpen(slot))));
    this.slider.value = Math.min(index, this.#lastPass);
    this.slider.ariaValueText = `Pass ${this.slider.value} of ${this.#lastPass}`;
    this.#part(".replay span").textContent = this.slider.ariaValueText;
  }

  #slot({ token_id, token, open }, wasOpen) {
    if (token === null) return make("span", { className: "blank" });
    const className = open ? "unsure" : wasOpen ? "settled new" : "settled";
    return make("span", { className }, this.stops.includes(token_id) ? ` ${END}` : token);
  }

  #showFigures({ stats, finish_reason }, firstMs, totalMs) {
    const count = this.#tokens.length;
    const figures = [
      [round(count / (stats?.passes ?? this.#lastPass)), "tokens per pass"],
      [round((1000 * count) / totalMs), "tokens/s"],
      [round(firstMs), "ms to the first token"],
      [round(count), "tokens"],
    ].map(([value, name]) => make("span", {}, make("b", {}, value), ` ${name}`));
    if (finish_reason === "length" && !this.body.template) figures.push(make("span", {}, "Cut at max tokens"));
    if (!stats && !this.failure) figures.push(make("span", {}, "Stopped"));
    this.#part(".figures").replaceChildren(...figures);
  }

  #fail(error) {
    this.failure = error;
    const hint = error instanceof NeedsKey ? " Enter it below, and send again." : "";
    Object.assign(this.#part(".error"), { hidden: false, textContent: error.message + hint });
  }
}
