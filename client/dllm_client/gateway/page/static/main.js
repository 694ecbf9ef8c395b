// The conversation, and the form that adds to it.

import { Answer } from "./answer.js";
import { byId, make } from "./dom.js";
import { NeedsKey, listModels, setKey } from "./server.js";
import { Side } from "./settings.js";

const EXAMPLES = {
  bundled: [
    { prompt: "spell 987654321" },
    { prompt: "sort q c x a m z b t f k" },
    { prompt: "parity 12 7 300" },
    { prompt: "spell 4021", template: "four{{1}} twenty{{1}}" },
  ],
  chat: [
    { prompt: "Explain in three sentences why the sky is blue." },
    { prompt: "Write a Python function that tests whether a number is prime." },
    { prompt: "What is the capital of France?", template: "The capital is{{1}}." },
  ],
  raw: [{ prompt: "The capital of France is", template: "{{1}}." }],
};

let sides = [];
let turns = []; // each has its `content`, and each side's `answers`
let running = [];
let pictures = []; // data URLs

const activeSides = () => sides.slice(0, byId("compare").checked ? 2 : 1);

async function connect() {
  try {
    const models = await listModels();
    if (!models.length) throw new Error("The server has no model that is ready.");
    if (!sides.length) sides = [0, 1].map(() => new Side(models, adapt, complain));
    await Promise.all(sides.filter((side) => !side.offer).map((side) => side.load()));
    byId("notice").hidden = byId("unlock").hidden = true;
    byId("composer").hidden = false;
    adapt();
    byId("prompt").focus();
  } catch (error) {
    complain(error);
  }
}

function complain(error) {
  const needsKey = error instanceof NeedsKey;
  byId("notice").firstChild.textContent = error.message;
  byId("notice").hidden = false;
  byId("retry").hidden = needsKey;
  byId("unlock").hidden = !needsKey;
  if (needsKey) byId("key").select();
}

// To the chosen models.
function adapt() {
  const active = activeSides();
  if (!active[0]?.offer) return;
  if (byId("sides").childElementCount !== active.length) {
    byId("sides").replaceChildren(...active.map((side) => side.element));
  }
  byId("attach").hidden = !active.every((side) => side.offer.takes_images);
  const { is_bundled, chats } = active[0].offer;
  const examples = EXAMPLES[is_bundled ? "bundled" : chats ? "chat" : "raw"];
  byId("examples").replaceChildren(...examples.map(exampleButton));
}

function exampleButton({ prompt, template = "" }) {
  const onclick = () => {
    byId("prompt").value = prompt;
    byId("template").value = template;
    byId("use-template").checked = Boolean(template);
    byId("template-row").hidden = !template;
    byId("composer").requestSubmit();
  };
  return make("button", { onclick }, prompt, ...(template ? [make("code", {}, template)] : []));
}

// A side that joins late takes over the first one's earlier answers.
function history(index) {
  return turns.flatMap(({ content, answers }) => {
    const { text } = answers[index] ?? answers[0];
    return text ? [{ role: "user", content }, { role: "assistant", content: text }] : [];
  });
}

function makeAnswer(side, index, text, content) {
  const body = side.fields;
  if (byId("use-template").checked && byId("template").value) {
    body.template = byId("template").value;
    delete body.max_tokens; // the template has its own length
  }
  if (!side.offer.chats) return new Answer(side, "completions", { ...body, prompt: text });
  const messages = [...history(index), { role: "user", content }];
  return new Answer(side, "chat/completions", { ...body, messages });
}

async function send(event) {
  event.preventDefault();
  const text = byId("prompt").value;
  if (running.length || !text.trim() || !activeSides().every((side) => side.check())) return;
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = parts.length ? [...parts, { type: "text", text }] : text;
  const answers = activeSides().map((side, index) => makeAnswer(side, index, text, content));
  turns.push({ content, answers });
  const shown = pictures.map((src) => make("img", { src, alt: "Your image" }));
  byId("turns").append(
    make("p", { className: "question", dir: "auto" }, ...shown, text),
    make("div", { className: "columns" }, ...answers.map((own) => own.element)),
  );
  byId("prompt").value = "";
  byId("welcome").hidden = true;
  setPictures([]);
  setRunning(answers);
  const main = document.querySelector("main");
  let top = (main.scrollTop = main.scrollHeight) && main.scrollTop;
  const follow = () => {
    if (main.scrollTop < top - 8) return; // the reader has scrolled up
    main.scrollTop = main.scrollHeight;
    top = main.scrollTop;
  };
  await Promise.all(answers.map((own) => own.run(follow)));
  follow();
  setRunning([]);
  const failures = answers.map((own) => own.failure).filter(Boolean);
  if (failures.length === answers.length) byId("prompt").value ||= text;
  failures.filter((own) => own instanceof NeedsKey).forEach(complain);
}

function setRunning(answers) {
  running = answers;
  byId("stop").hidden = !answers.length;
  byId("send").hidden = Boolean(answers.length);
  if (document.activeElement.offsetParent === null) byId("prompt").focus({ preventScroll: true });
}

function setPictures(urls) {
  pictures = urls;
  const button = (src, index) => {
    const onclick = () => setPictures(pictures.filter((_, other) => other !== index));
    const title = "Remove this image";
    return make("button", { type: "button", title, onclick }, make("img", { src, alt: title }));
  };
  byId("pictures").replaceChildren(...urls.map(button));
}

function attach() {
  for (const file of byId("image").files) {
    const reader = new FileReader();
    reader.onload = () => setPictures([...pictures, reader.result]);
    reader.onerror = () => complain(new Error(`${file.name} can't be read.`));
    reader.readAsDataURL(file);
  }
  byId("image").value = "";
}

const stop = () => running.forEach((own) => own.stop());

byId("composer").onsubmit = send;
byId("stop").onclick = stop;
byId("retry").onclick = connect;
byId("compare").onchange = () => {
  sides.forEach((side) => (side.element.open = byId("compare").checked));
  adapt();
};
byId("image").onchange = attach;
byId("attach").onclick = () => byId("image").click();
byId("colour").onchange = (event) => (document.body.dataset.colour = event.target.value);
byId("use-template").onchange = (event) => (byId("template-row").hidden = !event.target.checked);
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  connect();
};
byId("clear").onclick = () => {
  stop();
  turns = [];
  byId("turns").replaceChildren();
  byId("welcome").hidden = false;
};
document.onkeydown = (event) => {
  if (event.key === "Escape") stop();
};
connect();
