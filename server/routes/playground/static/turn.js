// A message with its reply and figures, and the record from which a reload draws them again.
import { element } from "./dom.js";
import { Reply } from "./reply.js";
import { checkString } from "./storage.js";

function toStep({ delta, logprobs, drafted }) {
  const tokens = (logprobs?.content ?? []).map(({ token, logprob, bytes, top_logprobs }, at) => {
    const top = top_logprobs.map((other) => [other.token, other.logprob]);
    return { name: token, logprob, bytes, top, ...(drafted?.[at] && { drafted: true }) };
  });
  return { reasoning: delta.reasoning_content ?? "", content: delta.content ?? "", tokens };
}

/** The panel reads a token's alternatives only later, so a stored step is checked whole now. */
function checkStep(step) {
  [step.reasoning, step.content].forEach(checkString);
  for (const token of step.tokens) {
    for (const [name, logprob] of [[token.name, token.logprob], ...token.top]) {
      checkString(name);
      if (!Number.isFinite(logprob)) throw new TypeError("not a logprob");
    }
  }
  return step;
}

export class Turn {
  element = element("div", { className: "turn" });
  #figures = element("p", { className: "figures waiting" }, "Waiting for the first token…");
  #steps = [];
  #times = []; // of each token, in ms after the message was sent
  #drafted = 0; // how many of those tokens were drafts
  #sent = performance.now();
  #ending = null;
  #mode;
  #reply;

  constructor(message, mode) {
    [this.message, this.#mode] = [message, mode];
    this.element.append(element("p", { className: "user", dir: "auto" }, message));
    this.#reply = new Reply(this.element, mode);
    this.element.append(this.#figures);
  }

  /** Throws if the record is damaged. */
  static fromRecord({ message, mode, steps, ending, figures }) {
    const turn = new Turn(checkString(message), mode);
    for (const step of steps) turn.#addStep(checkStep(step));
    turn.finish(checkString(ending));
    turn.#figures.textContent = checkString(figures);
    return turn;
  }

  /** Without its tokens, a record takes a hundredth of the room. */
  toRecord(withTokens) {
    const { reasoning, content } = this.#reply;
    const steps = withTokens ? this.#steps : [{ reasoning, content, tokens: [] }];
    const ending = this.#ending ?? "stopped";
    const figures = this.#ending ? this.#figures.textContent : this.#describe(ending);
    return { message: this.message, mode: this.#mode, steps, ending, figures };
  }

  /** What later requests send. Some templates refuse an empty reply, so its message goes too. */
  get messages() {
    const { content } = this.#reply;
    return content ? [{ role: "user", content: this.message }, { role: "assistant", content }] : [];
  }

  /** Whether the server sent neither text nor an ending. */
  get isUnanswered() {
    const isCutShort = ["stopped", "error"].includes(this.#ending);
    return isCutShort && !this.#reply.reasoning && !this.#reply.content;
  }

  add(choice) {
    const step = toStep(choice);
    this.#addStep(step);
    this.#times.push(...step.tokens.map(() => performance.now() - this.#sent));
    this.#drafted += step.tokens.filter((token) => token.drafted).length;
    if (choice.finish_reason) this.finish(choice.finish_reason);
    else if (step.tokens.length || step.content || step.reasoning) this.#report();
  }

  /** The first ending stands: a connection may still fail after the last token. */
  finish(ending) {
    if (this.#ending) return;
    this.#ending = ending;
    this.#reply.finish(ending);
    this.#report();
    if (!this.messages.length) this.#markLeftOut();
  }

  #addStep(step) {
    this.#steps.push(step);
    this.#reply.add(step);
  }

  #report() {
    this.#figures.classList.remove("waiting");
    this.#figures.textContent = this.#describe(this.#ending);
  }

  #describe(ending) {
    const [count, first, last] = [this.#times.length, this.#times[0], this.#times.at(-1)];
    const figures = [`${count} token${count === 1 ? "" : "s"}`];
    if (count) figures.push(`first after ${Math.round(first)} ms`);
    if (last > first) {
      figures.push(`${((1000 * (count - 1)) / (last - first)).toFixed(1)} tokens a second`);
    }
    if (this.#drafted) {
      figures.push(`${this.#drafted} drafted (${Math.round((100 * this.#drafted) / count)}%)`);
    }
    if (ending) figures.push(`finish: ${ending}`);
    return figures.join(" · ");
  }

  #markLeftOut() {
    const cause = this.#ending === "length" ? "The token limit came before any" : "There was no";
    const text = `${cause} answer, so later requests leave this message out. `;
    const button = element("button", { type: "button", className: "take-back" }, "Edit message");
    this.element.querySelector(".user").className = "left-out";
    this.element.append(element("p", { className: "note" }, text, button));
  }
}
