// Finds which tokens spell a reply's text.
//
// The logprobs list every token drawn, but the text lacks a stop string and the reasoning's tags,
// and it lags while the server holds back what may become one. So the text decides what is shown,
// and the tokens wait here until it comes.
const LEADING_TAGS = /^(\s*[<[]\/?think[>\]])*/i;

/** A piece is `{text, tokens}`. It has several tokens where a character is split over them, none
 * where the server gave no logprobs, and no text where its token is hidden. */
export class Pieces {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #split = []; // tokens that begin a character
  #waiting = [];

  add(token) {
    const text = this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true });
    this.#split.push(token);
    if (text || !this.#split[0].bytes.length) {
      this.#waiting.push({ text, tokens: this.#split.splice(0) });
    }
  }

  /** The pieces that spell `text`. If it `opens` the reasoning or the answer, tags may precede. */
  take(text, opens) {
    const spelt = this.#waiting.map((piece) => piece.text).join("");
    // An answer such as "hi" must not be found inside "</think>".
    let start = spelt.indexOf(text, opens ? LEADING_TAGS.exec(spelt)[0].length : 0);
    if (start < 0) start = spelt.indexOf(text);
    if (start < 0) {
      this.#waiting = [];
      return [{ text, tokens: [] }];
    }
    return [...this.#cut(start).filter((piece) => !piece.text), ...this.#cut(text.length)];
  }

  /** The tokens that never had text: the end token, and a character that was cut off. */
  finish() {
    const unfinished = this.#split.splice(0).map((token) => ({ text: "", tokens: [token] }));
    return [...this.#waiting.splice(0).filter((piece) => !piece.text), ...unfinished];
  }

  #cut(length) {
    const taken = [];
    while (length > 0) {
      const piece = this.#waiting.shift();
      const [text, rest] = [piece.text.slice(0, length), piece.text.slice(length)];
      if (rest) this.#waiting.unshift({ text: rest, tokens: piece.tokens.slice(-1) });
      taken.push({ text, tokens: piece.tokens });
      length -= text.length;
    }
    return taken;
  }
}
