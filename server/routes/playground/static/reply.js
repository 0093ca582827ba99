// One reply on the page: its shaded tokens, their alternatives, and its figures.
import { byId, element } from "./dom.js";

const percent = (logprob) => 100 * Math.exp(logprob);
const MOVES = { ArrowLeft: "previousSibling", ArrowRight: "nextSibling" };
const JUMPS = { Home: "firstChild", End: "lastChild" };

function showAlternatives(token, entry, mode) {
  document.querySelector(".shown")?.classList.remove("shown");
  token.classList.add("shown");
  const isDrawn = (other) => other.token === entry.token && other.logprob === entry.logprob;
  const others = entry.top_logprobs;
  const rows = (others.some(isDrawn) ? others : [...others, entry]).map((other) => {
    const bar = element("span", { className: "bar" });
    bar.style.width = `${percent(other.logprob)}%`;
    return element(
      "div",
      { className: isDrawn(other) ? "alternative drawn" : "alternative" },
      element("code", {}, JSON.stringify(other.token)),
      bar,
      element("span", {}, `${percent(other.logprob).toFixed(1)}%`),
    );
  });
  const title = mode === "raw_logprobs" ? "Raw: the model's own" : "Processed: after every option";
  byId("alternatives").replaceChildren(element("h2", {}, title), ...rows);
  byId("alternatives").hidden = false;
}

export class Reply {
  text = "";
  #tokens = element("div", { className: "reply" });
  #figures = element("p", { className: "figures" });
  #decoder = new TextDecoder(); // a character may be split over tokens
  #sent = performance.now();
  #first;
  #last;
  #count = 0;
  #mode;

  constructor(parent, mode) {
    this.#mode = mode;
    parent.append(this.#tokens, this.#figures);
    // A reply is one stop for the Tab key, and the arrows move within it.
    this.#tokens.addEventListener("keydown", (event) => {
      const next = event.target[MOVES[event.key]] ?? this.#tokens[JUMPS[event.key]];
      if (!next?.focus) return;
      event.preventDefault();
      next.focus();
    });
    this.#tokens.addEventListener("focusin", ({ target }) => {
      this.#tokens.querySelector("[tabindex='0']").tabIndex = -1;
      target.tabIndex = 0;
    });
  }

  add(choice) {
    const content = choice.delta.content ?? "";
    this.text += content;
    if (!choice.logprobs && content) this.#tokens.append(content);
    for (const entry of choice.logprobs?.content ?? []) this.#addToken(entry);
    this.report(choice.finish_reason);
  }

  report(ending) {
    const figures = [`${this.#count} tokens`];
    if (this.#count) figures.push(`first after ${Math.round(this.#first - this.#sent)} ms`);
    if (this.#last > this.#first) {
      const rate = (1000 * (this.#count - 1)) / (this.#last - this.#first);
      figures.push(`${rate.toFixed(1)} tokens a second`);
    }
    if (ending) figures.push(`finish: ${ending}`);
    this.#figures.textContent = figures.join(" · ");
  }

  #addToken(entry) {
    const text = this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
    const token = element("span", { className: "token", tabIndex: this.#count ? -1 : 0 });
    token.textContent = text;
    token.style.setProperty("--percent", `${Math.min(100, percent(entry.logprob))}%`);
    for (const type of ["pointerenter", "focus"]) {
      token.addEventListener(type, () => showAlternatives(token, entry, this.#mode));
    }
    this.#tokens.append(token);
    this.#count += 1;
    this.#last = performance.now();
    this.#first ??= this.#last;
  }
}
