// One reply on the page: its reasoning and its answer, as shaded tokens.
import { tokenElement } from "./alternatives.js";
import { element } from "./dom.js";
import { Pieces } from "./pieces.js";

/** The style sheet gives each newline a mark, which is not copied with the text. */
const withNewlines = (text) =>
  text.split(/(\n)/).map((s) => (s === "\n" ? element("span", { className: "newline" }, s) : s));

export class Reply {
  reasoning = "";
  content = "";
  #boxes = {
    reasoning: element("div", { className: "reasoning", dir: "auto" }),
    content: element("div", { className: "reply", dir: "auto" }),
  };
  #thoughts = element(
    "details",
    { open: true, hidden: true },
    element("summary", {}, "Reasoning (not sent back)"),
    this.#boxes.reasoning,
  );
  #pieces = new Pieces();
  #last = {}; // the token drawn last, which may have more text to come, its element and its box
  #mode;

  constructor(parent, mode) {
    this.#mode = mode;
    parent.append(this.#thoughts, this.#boxes.content);
  }

  /** Takes `{reasoning, content, tokens}`: what one chunk adds. */
  add(step) {
    for (const token of step.tokens) this.#pieces.add(token);
    for (const [field, box] of Object.entries(this.#boxes)) {
      if (!step[field]) continue;
      for (const piece of this.#pieces.take(step[field], !this[field])) this.#draw(box, piece);
      this[field] += step[field];
    }
    this.#thoughts.hidden = !this.reasoning;
  }

  finish(ending) {
    const pieces = this.#pieces.finish();
    for (const piece of pieces) {
      this.#draw(this.#boxes.content, piece, ending === "stop" && piece === pieces.at(-1));
    }
  }

  #draw(box, { text, tokens }, isEnd = false) {
    if (!tokens.length) return box.append(text);
    if (tokens[0] === this.#last.token && box === this.#last.box) {
      return this.#last.holder.append(...withNewlines(text));
    }
    const elements = tokens.map((token) => tokenElement(token, this.#mode));
    const whole = elements.at(-1);
    if (!box.querySelector(".token")) elements[0].tabIndex = 0;
    if (!text) whole.dataset.label = isEnd ? "end" : tokens[0].bytes.length ? "cut off" : "hidden";
    let holder = whole;
    if (elements.length === 1) {
      box.append(whole);
    } else {
      // The tokens of a split character are stripes behind it, each with its own shade.
      elements.slice(0, -1).forEach((stripe, index) => stripe.style.setProperty("--index", index));
      const split = element("span", { className: "split" }, ...elements);
      split.style.setProperty("--count", elements.length);
      holder = whole.appendChild(element("span"));
      box.append(split);
    }
    holder.append(...withNewlines(text));
    this.#last = { token: tokens.at(-1), holder, box };
  }
}
