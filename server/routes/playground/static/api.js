// The server's routes. Paths are relative, so the page also works behind a proxy's prefix.
const CHAT = "v1/chat/completions";

/** Joins fields whose values are JSON text already. What the user typed thus goes as typed:
 * JavaScript's own values would round large numbers, and reorder keys such as "2" and "1". */
export function jsonObject(fields) {
  const pairs = Object.entries(fields).map(([name, text]) => `${JSON.stringify(name)}:${text}`);
  return `{${pairs.join(",")}}`;
}

/** A browser tells a page nothing of why a connection failed, save that it is offline. */
function connectionError(what) {
  const cause = navigator.onLine
    ? "It may have stopped, or the network may be down."
    : "This browser is offline.";
  return new Error(`${what} ${cause}`);
}

async function call(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw new Error("The API key holds a character that is not ASCII.");
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const reply = await fetch(path, { ...options, headers }).catch(() => {
    throw connectionError(`No connection to the server at ${location.host}.`);
  });
  if (reply.ok) return reply;
  const { status, statusText } = reply;
  const body = await reply.json().catch(() => null);
  let message = body?.error?.message ?? `The server answered ${`${status} ${statusText}`.trim()}.`;
  if (status === 401) {
    message = `The API key is ${key ? "wrong" : "missing"}. Enter it at the end of the settings.`;
  }
  throw Object.assign(new Error(message), { status });
}

export const get = async (path, key) => (await call(path, key)).json();

/** Yields the one choice of each chunk. `body` is JSON text. */
export async function* streamChat(body, key, signal) {
  const reply = await call(CHAT, key, { method: "POST", body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let part; !(part = await read()).done; ) {
    const lines = (rest + part.value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
  throw connectionError("The connection to the server was lost before the reply ended.");
}

/** The key stays out of it, since such commands get pasted into chats and tickets. */
export function asCurl(body, needsKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quoted(new URL(CHAT, location.href).href)}`,
    "-H 'content-type: application/json'",
    ...(needsKey ? ['-H "authorization: Bearer $TOKENLOOM_API_KEY"'] : []),
    `-d ${quoted(body)}`,
  ].join(" \\\n  ");
}
