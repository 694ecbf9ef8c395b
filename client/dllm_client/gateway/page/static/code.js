// A call as curl and as Python.

import { hasKey } from "./server.js";

const OPENAI_FIELDS = ["model", "messages", "prompt", "max_tokens", "temperature", "seed"];
const base = () => new URL("v1", location.href).href;

// A picture would fill the screen.
const json = (value) =>
  JSON.stringify(value, (key, own) => (key === "url" ? own.replace(/,.*/s, ",...") : own));

export function asCurl(route, body) {
  const quoted = `'${json(body).replaceAll("'", "'\\''")}'`;
  const key = hasKey() ? ['-H "Authorization: Bearer $DLLM_API_KEY"'] : [];
  const type = "-H 'Content-Type: application/json'";
  return [`curl ${base()}/${route}`, ...key, type, `-d ${quoted}`].join(" \\\n  ");
}

// A body holds only strings, numbers, lists and objects, which Python writes as JSON does.
export function asPython(route, body) {
  const entries = Object.entries(body);
  const named = entries.filter(([name]) => OPENAI_FIELDS.includes(name));
  const others = entries.filter(([name]) => !OPENAI_FIELDS.includes(name));
  if (others.length) named.push(["extra_body", Object.fromEntries(others)]);
  const key = hasKey() ? 'os.environ["DLLM_API_KEY"]' : '"unused"';
  return [
    ...(hasKey() ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${json(base())}, api_key=${key})`,
    `answer = client.${route.replace("/", ".")}.create(`,
    ...named.map(([name, value]) => `    ${name}=${json(value)},`),
    ")",
    `print(answer.choices[0].${body.messages ? "message.content" : "text"})`,
  ].join("\n");
}
