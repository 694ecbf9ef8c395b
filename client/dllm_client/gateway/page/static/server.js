// Calls to the gateway. Every failure is an Error whose message can be shown.

const KEY = "dllm-triton key";
const LOST = "The server can't be reached. It may have stopped, or still be starting.";

export class NeedsKey extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key.trim());

async function call(path, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  let response;
  try {
    if (hasKey()) headers.set("Authorization", `Bearer ${sessionStorage.getItem(KEY)}`);
  } catch {
    throw new NeedsKey("That key has characters that a browser can't send.");
  }
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    throw new Error(LOST);
  }
  if (response.status === 401) {
    throw new NeedsKey(hasKey() ? "The server refused that key." : "This server asks for a key.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

export async function describe(model) {
  return (await call(`page/model?${new URLSearchParams({ model })}`)).json();
}

// Yields an event for each pass. The last has `stats`.
export async function* passes(route, body, signal) {
  const response = await call(`page/${route}`, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("The connection to the server was lost.");
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.stats) return;
    }
  }
}
