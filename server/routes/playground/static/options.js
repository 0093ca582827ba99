// A control for each sampling option, and the request fields that they make.
import CONTROLS from "./controls.js"; // the server makes it from the options' declarations
import { byId, element } from "./dom.js";

// Where this page starts from other values than the server's defaults.
const PRESETS = { top_logprobs: { value: 5, required: true }, max_tokens: { value: 256, min: 1 } };
const WIDE_NAME_LENGTH = 20; // a name this long takes a whole row
const FIRST_GROUPS = ["Sampling", "Probabilities"];
const controls = new Map();
const edited = new Set();

function labelledControl([name, { group, choices, ...properties }]) {
  const control = choices
    ? element("select", { name, ...properties }, ...choices.map((choice) => new Option(choice)))
    : element("input", { name, ...properties, ...PRESETS[name] });
  control.addEventListener("input", () => edited.add(name));
  controls.set(name, control);
  const parts = control.type === "checkbox" ? [control, name] : [name, control];
  return element("label", { className: name.length >= WIDE_NAME_LENGTH ? "wide" : "" }, ...parts);
}

const entries = Object.entries(CONTROLS);
const groups = new Set([...FIRST_GROUPS, ...entries.map(([, { group }]) => group)]);
byId("settings").prepend(
  ...[...groups].map((title) => {
    const labels = entries.filter(([, { group }]) => group === title).map(labelledControl);
    return element("fieldset", {}, element("legend", {}, title), ...labels);
  }),
);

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
