// The conversation, and the buttons that act on it.
import { closeAlternatives, scrollLog } from "./alternatives.js";
import { asCurl, get, jsonObject, streamChat } from "./api.js";
import { byId } from "./dom.js";
import { clearTokenIds, readOptions, showDefaults } from "./options.js";
import { checkString, fill, load, remember, store } from "./storage.js";
import { Turn } from "./turn.js";

const [log, message] = [byId("turns"), byId("message")];
const FOLLOWING_PIXELS = 60; // a reader this near the log's end is kept there
let turns = load("turns", (records) => records.map(Turn.fromRecord)) ?? [];
let lastRequest = load("request", checkString) ?? "";
let model = null; // null until the server has answered
let running = null; // the AbortController of the reply being streamed

const key = () => byId("key").value.trim();

/** A handler whose errors are shown on the page. */
const reporting = (action) => async (event) => {
  event?.preventDefault();
  byId("error").textContent = byId("notice").textContent = "";
  try {
    await action();
  } catch (error) {
    following(() => (byId("error").textContent = error.message));
  }
};

/** Makes a change that may push the log's end out of view. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOWING_PIXELS;
  change();
  if (atEnd) scrollLog();
}

/** If storage is short, the older replies lose their probabilities before any text is lost. */
function save() {
  for (let plain = 0; ; plain = Math.ceil((plain + turns.length) / 2)) {
    if (store("turns", turns.map((turn, index) => turn.toRecord(index >= plain)))) break;
    if (plain < turns.length) continue;
    store("turns", []);
    if (turns.length) byId("notice").textContent = "This chat cannot be kept across a reload.";
    break;
  }
  if (!store("request", lastRequest)) store("request", "");
}

function setTurns(next) {
  for (const turn of turns) if (!next.includes(turn)) turn.element.remove();
  turns = next;
  log.append(...turns.map((turn) => turn.element).filter((node) => !node.isConnected));
  byId("hint").hidden = turns.length > 0;
  closeAlternatives();
  save();
}

/** Moves a message from the log back into the box, ahead of whatever has been typed since. */
function takeBack(turn) {
  fill(message, [turn.message, message.value].filter((text) => text.trim()).join("\n\n"));
  setTurns(turns.filter((other) => other !== turn));
}

async function connect() {
  const [models, defaults] = await Promise.all(
    ["v1/models", "v1/defaults"].map((path) => get(path, key())),
  );
  const earlier = load("model", checkString);
  model = byId("model").textContent = models.data[0].id;
  store("model", model);
  showDefaults(defaults);
  if (earlier && earlier !== model) {
    const cleared = clearTokenIds().join(", ");
    const advice = cleared && ` Its token ids differ, so these were cleared: ${cleared}.`;
    byId("notice").textContent = `The model was ${earlier}, and is now ${model}.${advice}`;
  }
}

/** The body, as JSON text, of a request with these messages and the settings as they stand. */
function request(messages) {
  const system = byId("system").value;
  if (system) messages = [{ role: "system", content: system }, ...messages];
  return jsonObject({
    ...(model && { model: JSON.stringify(model) }),
    messages: JSON.stringify(messages),
    stream: "true",
    logprobs: "true",
    return_drafted: "true",
    ...readOptions(),
  });
}

const nextRequest = () =>
  request([...turns.flatMap((turn) => turn.messages), { role: "user", content: message.value }]);

function setRunning(controller) {
  if (document.activeElement.matches("#send, #stop")) message.focus();
  running = controller;
  byId("send").disabled = Boolean(running);
  byId("stop").disabled = !running;
  log.ariaBusy = String(Boolean(running));
}

async function send() {
  if (!model) await connect();
  if (running || !message.value.trim()) return;
  lastRequest = nextRequest();
  const turn = new Turn(message.value, JSON.parse(lastRequest).logprobs_mode);
  setTurns([...turns, turn]);
  fill(message, "");
  scrollLog();
  setRunning(new AbortController());
  try {
    for await (const choice of streamChat(lastRequest, key(), running.signal)) {
      following(() => turn.add(choice));
    }
  } catch (error) {
    const stopped = running.signal.aborted;
    following(() => turn.finish(stopped ? "stopped" : "error"));
    // Under a new draft the message stays in the log, marked, with a button that takes it back.
    if (turn.isUnanswered && turns.includes(turn) && !message.value.trim()) takeBack(turn);
    if (error.status === 404) model = null; // the server may have restarted with another model
    if (!stopped) throw error;
  } finally {
    setRunning(null);
    save();
  }
}

function clear() {
  running?.abort();
  lastRequest = "";
  setTurns([]);
  closeCurl();
  message.focus();
}

/** The request to copy, and the words that say which it is. */
function chooseRequest() {
  const isDraft = Boolean(message.value.trim());
  if (isDraft || !lastRequest) {
    const text = isDraft ? "your draft" : "an empty message";
    return [nextRequest(), `The next request: ${text}, with the current settings.`];
  }
  let unchanged = false;
  try {
    const { messages } = JSON.parse(lastRequest);
    unchanged = request(messages.filter(({ role }) => role !== "system")) === lastRequest;
  } catch {
    // Settings that cannot be read are not the ones that were sent.
  }
  const advice = " The settings have changed since; type a message to copy the next request.";
  return [lastRequest, `The last request, as it was sent.${unchanged ? "" : advice}`];
}

async function copy() {
  const [body, label] = chooseRequest();
  following(() => {
    byId("curl").textContent = asCurl(body, Boolean(key()));
    byId("curl-label").textContent = label;
    byId("command").hidden = false;
  });
  try {
    await navigator.clipboard.writeText(byId("curl").textContent);
    byId("copied").textContent = "Copied";
  } catch {
    // Browsers give the clipboard only to HTTPS and localhost.
    getSelection().selectAllChildren(byId("curl"));
    byId("copied").textContent = "Selected below; copy it from there";
  }
}

/** Returns whether it was open. */
function closeCurl() {
  const wasOpen = !byId("command").hidden;
  byId("command").hidden = true;
  byId("copied").textContent = "";
  return wasOpen;
}

byId("chat").addEventListener("submit", reporting(send));
byId("settings").addEventListener("submit", (event) => event.preventDefault());
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", reporting(clear));
byId("copy").addEventListener("click", reporting(copy));
byId("key").addEventListener("change", reporting(connect));
log.addEventListener("click", ({ target }) => {
  if (!target.matches(".take-back")) return;
  takeBack(turns.find((turn) => turn.element.contains(target)));
  message.focus();
});
message.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) reporting(send)(event);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  if (!closeAlternatives() && !closeCurl()) running?.abort();
});
document.addEventListener("input", closeCurl); // an edit would make its label untrue
addEventListener("pagehide", () => running && save());

for (const id of ["message", "system", "key"]) remember(byId(id));
setTurns(turns);
scrollLog();
reporting(connect)();
