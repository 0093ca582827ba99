// The panel of one token's alternatives, and the ways to reach a token: pointer, touch and keys.
import { byId, element } from "./dom.js";

const [panel, log] = [byId("alternatives"), byId("turns")];
const SCROLL_STEP = 40;
const JITTER_PIXELS = 4;
const details = new WeakMap(); // from a token's element to its logprobs
let shown = null;
let pointer = [-Infinity, -Infinity];
let isResting = false; // a key has been pressed since the pointer last moved

const percent = (logprob) => Math.min(100, 100 * Math.exp(logprob));

/** Only what is impossible reads 0%, and only what is certain reads 100%. */
function percentText(logprob) {
  const value = percent(logprob);
  if (value === 0 || value === 100) return `${value}%`;
  if (value > 99.9) return ">99.9%";
  if (value >= 1) return `${value.toFixed(1)}%`;
  return `${value >= 0.001 ? value.toPrecision(2) : value.toExponential(1)}%`;
}

/** A shaded element, with no text yet, that opens the panel. */
export function tokenElement(token, mode) {
  const made = element("span", { className: "token", tabIndex: -1 });
  made.style.setProperty("--percent", `${percent(token.logprob).toFixed(3)}%`);
  made.classList.toggle("drafted", Boolean(token.drafted));
  if (token.drafted) made.ariaDescription = "drafted";
  details.set(made, { ...token, mode });
  return made;
}

function row([name, logprob], isDrawn) {
  const bar = element("span", { className: "bar" });
  bar.style.width = `${percent(logprob).toFixed(3)}%`;
  const spelling = name.startsWith("bytes:") ? name.slice("bytes:".length) : JSON.stringify(name);
  return element(
    "div",
    { className: isDrawn ? "alternative drawn" : "alternative" },
    element("code", { title: spelling }, spelling),
    bar,
    element("span", {}, percentText(logprob)),
  );
}

/** On a narrow screen the panel lies over the page, at the edge where the token is not. */
function avoidToken() {
  if (!shown) return;
  const [token, box] = [shown.getBoundingClientRect(), panel.getBoundingClientRect()];
  if (token.bottom > box.top && token.top < box.bottom) {
    panel.classList.toggle("above", token.top + token.bottom > innerHeight);
  }
}

function show(target) {
  if (target === shown) return;
  const { name, logprob, top, mode, drafted } = details.get(target);
  const drawn = top.find((other) => other[0] === name && other[1] === logprob);
  const rows = top.map((other) => row(other, other === drawn));
  if (!drawn) rows.push(row([name, logprob], true));
  byId("rows").replaceChildren(...rows);
  // The drawn token may need a row more, and the buttons must not move under a finger.
  byId("rows").style.minHeight = `${top.length + 1}lh`;
  panel.querySelector("h2").textContent =
    mode === "processed_logprobs" ? "Processed: after every option" : "Raw: the model's own";
  byId("origin").textContent = drafted ? "Drafted, and then drawn by the model" : "";
  if (!shown) panel.classList.toggle("above", target.getBoundingClientRect().y > innerHeight / 2);
  shown?.classList.remove("shown");
  shown = target;
  shown.classList.add("shown");
  panel.hidden = false;
  avoidToken();
}

/** Returns whether the panel was open. */
export function closeAlternatives() {
  if (!shown) return false;
  if (panel.contains(document.activeElement)) shown.focus({ preventScroll: true });
  shown.classList.remove("shown");
  shown = null;
  panel.hidden = true;
  return true;
}

/** Scrolls the log to its end, or as far as leaves the panel's token in view. */
export function scrollLog() {
  const top = (node) => node.getBoundingClientRect().top;
  log.scrollTop += shown ? Math.max(0, top(shown) - top(log) - 4) : log.scrollHeight;
}

function move(from, key) {
  const tokens = [...from.closest(".reply, .reasoning").querySelectorAll(".token")];
  const at = tokens.indexOf(from);
  const index = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: tokens.length - 1 }[key];
  if (index === undefined) return false;
  const next = tokens[index] ?? from;
  next.focus();
  show(next);
  return true;
}

// Only a pointer that moves chooses a token. Tokens also stream and scroll under one that rests.
document.addEventListener("pointermove", ({ target, pointerType, clientX, clientY }) => {
  const distance = Math.hypot(clientX - pointer[0], clientY - pointer[1]);
  if (pointerType === "touch" || distance <= (isResting ? JITTER_PIXELS : 0)) return;
  [pointer, isResting] = [[clientX, clientY], false];
  const token = target.closest?.(".token");
  if (token) show(token);
});
document.addEventListener("keydown", () => (isResting = true));
document.addEventListener("click", ({ target }) => {
  const token = target.closest(".token");
  if (token) show(token);
  else if (!panel.contains(target)) closeAlternatives();
});
log.addEventListener("focusin", ({ target }) => {
  if (!details.has(target)) return;
  // A reply is one stop for the Tab key, and the arrows move within it.
  target.closest(".reply, .reasoning").querySelector("[tabindex='0']").tabIndex = -1;
  target.tabIndex = 0;
  show(target);
});
log.addEventListener("keydown", (event) => {
  if (!details.has(event.target) || event.altKey || event.ctrlKey || event.metaKey) return;
  const scroll = { ArrowUp: -SCROLL_STEP, ArrowDown: SCROLL_STEP }[event.key];
  const scrolls = scroll && panel.scrollHeight > panel.clientHeight;
  if (scrolls) panel.scrollTop += scroll;
  if (scrolls || move(event.target, event.key)) event.preventDefault();
});
byId("message").addEventListener("focus", closeAlternatives);
byId("previous").addEventListener("click", () => move(shown, "ArrowLeft"));
byId("next").addEventListener("click", () => move(shown, "ArrowRight"));
byId("close").addEventListener("click", closeAlternatives);
document.addEventListener("scroll", avoidToken, true);
addEventListener("resize", avoidToken);
