// A control for each sampling option, and the request fields that they make.
import { byId, element } from "./dom.js";

const number = (min, max, step = "any") => ({ type: "number", min, max, step });
const json = (placeholder) => ({ type: "text", placeholder, spellcheck: false });
const flag = (defaultChecked) => ({ type: "checkbox", defaultChecked });
const SAFE = Number.MAX_SAFE_INTEGER;

const GROUPS = {
  Sampling: {
    temperature: number(0, 100),
    top_k: number(-1, SAFE, 1),
    top_p: number(0, 1),
    min_p: number(0, 1),
    seed: { ...number(-SAFE, SAFE, 1), placeholder: "fresh" },
    repetition_penalty: number(0, SAFE),
    frequency_penalty: number(-2, 2),
    presence_penalty: number(-2, 2),
  },
  Probabilities: {
    logprobs_mode: { choices: ["raw_logprobs", "processed_logprobs"] },
    top_logprobs: { ...number(0, 20, 1), value: 5, required: true },
  },
  "Tokens (as JSON)": {
    logit_bias: json('{"42": -100}'),
    bad_words: json('["delve"]'),
    allowed_token_ids: json("[42, 43]"),
  },
  Ending: {
    max_tokens: { ...number(1, SAFE, 1), value: 256 },
    min_tokens: number(0, SAFE, 1),
    stop: json('["END"]'),
    stop_token_ids: json("[42]"),
    repetition_detection: json('{"max_pattern_size": 20, "min_count": 5}'),
    ignore_eos: flag(false),
    skip_special_tokens: flag(true),
    include_stop_str_in_output: flag(false),
  },
};
const WIDE = ["repetition_detection", "include_stop_str_in_output"];
const controls = new Map();
const edited = new Set();

for (const [title, options] of Object.entries(GROUPS).reverse()) {
  const labels = Object.entries(options).map(([name, { choices, ...properties }]) => {
    const control = choices
      ? element("select", { name }, ...choices.map((choice) => new Option(choice)))
      : element("input", { name, ...properties });
    control.addEventListener("input", () => edited.add(name));
    controls.set(name, control);
    const parts = control.type === "checkbox" ? [control, name] : [name, control];
    return element("label", { className: WIDE.includes(name) ? "wide" : "" }, ...parts);
  });
  byId("settings").prepend(element("fieldset", {}, element("legend", {}, title), ...labels));
}

export function showDefaults(defaults) {
  for (const [name, { value, source }] of Object.entries(defaults)) {
    const control = controls.get(name);
    if (!control || edited.has(name)) continue;
    const text = typeof value === "object" ? JSON.stringify(value) : value;
    control.value = text === "{}" || value === null ? "" : text;
    control.title = `The server's default (${source})`;
  }
}

function parse(name, text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
}

/** Throws an error that names the control at fault. An empty one is left to the server. */
export function readOptions() {
  const options = {};
  for (const [name, control] of controls) {
    if (!control.checkValidity()) throw new Error(`${name}: ${control.validationMessage}`);
    if (control.type === "checkbox") {
      if (control.checked !== control.defaultChecked) options[name] = control.checked;
    } else if (control.value.trim()) {
      const read = { number: Number, text: (text) => parse(name, text) }[control.type] ?? String;
      options[name] = read(control.value);
    }
  }
  const [kind, text] = [byId("constraint-kind").value, byId("constraint").value];
  if (text.trim()) {
    options.structured_outputs = { [kind]: kind === "json" ? parse("The schema", text) : text };
  }
  return options;
}
