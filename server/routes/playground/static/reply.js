// One reply on the page: its reasoning and its answer, as shaded tokens.
import { tokenElement } from "./alternatives.js";
import { element } from "./dom.js";
import { Pieces } from "./pieces.js";

/** The style sheet gives each newline a mark, which is not copied with the text. */
const withNewlines = (text) =>
  text.split(/(\n)/).map((s) => (s === "\n" ? element("span", { className: "newline" }, s) : s));

const graphemes = new Intl.Segmenter();

/** Whether `text` goes on with the last character of `before`, as a skin tone or an accent does. */
const extendsCharacter = (before, text) =>
  graphemes.segment(before + text).containing(before.length).index < before.length;

/** The tokens of a split character are stripes behind it, each with its own shade. */
function splitElement(elements, holder) {
  const split = element("span", { className: "split" }, ...elements);
  split.style.setProperty("--count", elements.length);
  elements.forEach((stripe, index) => {
    stripe.style.setProperty("--index", index);
    stripe.replaceChildren();
  });
  elements.at(-1).append(holder);
  return split;
}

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
  #last = {}; // what was drawn last, which may have more text to come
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
    const last = this.#last.node && this.#last.node === box.lastChild ? this.#last : null;
    if (!tokens.length) return box.append(text);
    if (tokens[0] === last?.token) return last.holder.append(...withNewlines(text));
    let elements = tokens.map((token) => tokenElement(token, this.#mode));
    let [node, holder] = [elements[0], elements[0]];
    if (!box.querySelector(".token")) node.tabIndex = 0;
    if (!text) node.dataset.label = isEnd ? "end" : tokens[0].bytes.length ? "cut off" : "hidden";
    if (elements.length > 1) {
      // A browser does not join glyphs across a stripe, so a flag or a family is drawn as one.
      if (last && extendsCharacter(last.holder.textContent, text)) {
        [elements, text] = [[...last.elements, ...elements], last.holder.textContent + text];
        last.node.remove();
      }
      holder = element("span");
      node = splitElement(elements, holder);
    }
    holder.append(...withNewlines(text));
    box.append(node);
    this.#last = { token: tokens.at(-1), elements, node, holder };
  }
}
