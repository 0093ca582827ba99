// The server's routes. Paths are relative, so the page also works behind a proxy's prefix.
const CHAT = "v1/chat/completions";

async function call(path, key, options = {}) {
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const reply = await fetch(path, { ...options, headers });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${reply.status}.`);
}

export const get = async (path, key) => (await call(path, key)).json();

/** Yields the one choice of each chunk. */
export async function* streamChat(body, key, signal) {
  const reply = await call(CHAT, key, { method: "POST", body: JSON.stringify(body), signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const frames = (rest + part.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

/** The key stays out of it, since such commands get pasted into chats and tickets. */
export function asCurl(body, needsKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quoted(new URL(CHAT, location.href).href)}`,
    "-H 'content-type: application/json'",
    ...(needsKey ? ['-H "authorization: Bearer $TOKENLOOM_API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}
