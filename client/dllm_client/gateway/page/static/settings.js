// One side's model and parameters. The controls come from what the server says of its algorithms.

import { fromTemplate, make } from "./dom.js";
import { describe } from "./server.js";

const COMMON = {
  temperature: { type: "number", minimum: 0 },
  max_tokens: { type: "integer", minimum: 1, default: 256 },
  seed: { type: "integer" },
};

function control(name, schema) {
  const choices = schema.enum ?? (schema.type === "boolean" ? [false, true] : null);
  const value = schema.default ?? "";
  let input;
  if (choices) {
    input = make("select", { name }, ...choices.map((own) => new Option(own)));
  } else if (["number", "integer"].includes(schema.type)) {
    const [min, max] = [schema.minimum ?? "", schema.maximum ?? ""];
    const step = schema.type === "integer" ? 1 : "any";
    input = make("input", { name, type: "number", min, max, step, placeholder: "–" });
  } else {
    input = make("input", { name });
  }
  input.value = input.dataset.usual = value;
  return make("label", {}, name.replaceAll("_", " "), input);
}

const controls = (schemas) => Object.entries(schemas).map((entry) => control(...entry));
const valueOf = (input) => (input.type === "number" ? Number(input.value) : input.value);

export class Side {
  offer = null; // what the chosen model takes

  constructor(models, onModel, onError) {
    this.element = fromTemplate("side");
    this.model = this.element.querySelector("[name=model]");
    this.algorithm = this.element.querySelector("[name=algorithm]");
    const label = (own) => (own.parent ? `${own.id} (adapter)` : own.id);
    this.model.append(...models.map((own) => new Option(label(own), own.id)));
    this.element.querySelector(".common").append(...controls(COMMON));
    this.model.onchange = () => this.load().then(onModel, onError);
    this.algorithm.onchange = () => this.#showParameters();
    this.element.oninput = () => this.#showBrief();
  }

  async load() {
    const model = this.model.value;
    const offer = await describe(model);
    if (model !== this.model.value) return; // another was chosen meanwhile
    this.offer = offer;
    this.algorithm.replaceChildren(...Object.keys(offer.algorithms).map((own) => new Option(own)));
    this.#showParameters();
  }

  // The body's fields, without those that are as the server has them.
  get fields() {
    const fields = { model: this.model.value };
    if (this.algorithm.selectedIndex > 0) fields.algorithm = this.algorithm.value;
    for (const input of this.element.querySelectorAll("[data-usual]")) {
      const isGiven = input.value !== input.dataset.usual || input.name in COMMON;
      if (input.value !== "" && isGiven) fields[input.name] = valueOf(input);
    }
    return fields;
  }

  get brief() {
    const { model, algorithm, max_tokens, ...others } = this.fields;
    const changes = Object.entries(others).map(([name, value]) => `${name} ${value}`);
    return [model, this.algorithm.value, ...changes].join(" · ");
  }

  // If one is out of range, it opens to show which.
  check() {
    const bad = this.element.querySelector(":invalid");
    if (bad) this.element.open = true;
    return !bad || bad.reportValidity();
  }

  #showParameters() {
    const schemas = this.offer.algorithms[this.algorithm.value];
    this.element.querySelector(".own").replaceChildren(...controls(schemas));
    this.#showBrief();
  }

  #showBrief() {
    this.element.querySelector(".brief").textContent = this.brief;
  }
}
