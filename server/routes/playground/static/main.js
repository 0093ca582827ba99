// The conversation, and the buttons that act on it.
import { asCurl, get, streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { readOptions, showDefaults } from "./options.js";
import { Reply } from "./reply.js";

const [turns, message] = [byId("turns"), byId("message")];
let history = [];
let lastRequest = null;
let running = null; // the AbortController of the reply being streamed

const key = () => byId("key").value.trim();

/** A handler whose errors are shown on the page. */
const reporting = (action) => async (event) => {
  event?.preventDefault();
  byId("error").textContent = byId("copied").textContent = "";
  try {
    await action();
  } catch (error) {
    byId("error").textContent = error.message;
  }
};

async function connect() {
  const [models, defaults] = await Promise.all([get("v1/models", key()), get("v1/defaults", key())]);
  byId("model").textContent = models.data[0].id;
  showDefaults(defaults);
}

function nextRequest() {
  const system = byId("system").value;
  const messages = [...history, { role: "user", content: message.value }];
  if (system) messages.unshift({ role: "system", content: system });
  const model = byId("model").textContent || undefined;
  return { model, messages, stream: true, logprobs: true, ...readOptions() };
}

function setRunning(controller) {
  if (document.activeElement.matches("#send, #stop")) message.focus();
  running = controller;
  byId("send").disabled = Boolean(running);
  byId("stop").disabled = !running;
  turns.ariaBusy = String(Boolean(running));
}

async function send() {
  if (running || !message.value.trim()) return;
  const request = (lastRequest = nextRequest());
  const [asked, earlier] = [request.messages.at(-1), history];
  const turn = element("div", {}, element("p", { className: "user" }, asked.content));
  const reply = new Reply(turn, request.logprobs_mode);
  byId("hint").hidden = byId("curl").hidden = true;
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;
  message.value = "";
  setRunning(new AbortController());
  try {
    for await (const choice of streamChat(request, key(), running.signal)) {
      const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
      reply.add(choice);
      if (following) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    reply.report(running.signal.aborted ? "stopped" : "error");
    if (!running.signal.aborted) {
      if (!reply.text) {
        // Nothing came, so the message goes back into its box for another try.
        turn.remove();
        message.value ||= asked.content;
      }
      throw error;
    }
  } finally {
    // Some templates refuse an empty turn, so a message that got no text is left out with it.
    if (reply.text) earlier.push(asked, { role: "assistant", content: reply.text });
    setRunning(null);
  }
}

function clear() {
  running?.abort();
  [history, lastRequest] = [[], null];
  turns.replaceChildren(byId("hint"));
  byId("hint").hidden = false;
  byId("alternatives").hidden = byId("curl").hidden = true;
  message.focus();
}

async function copy() {
  const request = message.value.trim() || !lastRequest ? nextRequest() : lastRequest;
  byId("curl").textContent = asCurl(request, Boolean(key()));
  byId("curl").hidden = false;
  try {
    await navigator.clipboard.writeText(byId("curl").textContent);
    byId("copied").textContent = "Copied";
  } catch {
    // Browsers give the clipboard only to HTTPS and localhost.
    getSelection().selectAllChildren(byId("curl"));
    byId("copied").textContent = "Selected below; copy it from there";
  }
}

byId("chat").addEventListener("submit", reporting(send));
byId("settings").addEventListener("submit", (event) => event.preventDefault());
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", reporting(clear));
byId("copy").addEventListener("click", reporting(copy));
byId("key").addEventListener("change", reporting(connect));
message.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) reporting(send)(event);
});
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
reporting(connect)();
