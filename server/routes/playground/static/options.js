// A control for each sampling option, and the request fields that they make.
import { jsonObject } from "./api.js";
import { schemaFields } from "./constraint.js";
import CONTROLS from "./controls.js"; // the server makes it from the options' declarations
import { byId, element } from "./dom.js";
import { fill, remember } from "./storage.js";

// Where this page starts from other values than the server's defaults.
const PRESETS = { top_logprobs: { value: 5, required: true }, max_tokens: { value: 256, min: 1 } };
const WIDE_NAME_LENGTH = 20; // a name this long takes a whole row
const FIRST_GROUPS = ["Sampling", "Probabilities"];
const TOKEN_ID_OPTIONS = ["logit_bias", "allowed_token_ids", "stop_token_ids"];
const controls = new Map();
const edited = new Set(); // only these are stored, so the rest follow the server's defaults

function labelledControl([name, { group, choices, ...properties }]) {
  const control = choices
    ? element("select", { name, ...properties }, ...choices.map((choice) => new Option(choice)))
    : element("input", { name, ...properties, ...PRESETS[name] });
  if (remember(control)) edited.add(name);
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
for (const id of ["constraint-kind", "constraint"]) remember(byId(id));

export function showDefaults(defaults) {
  for (const [name, { value, source }] of Object.entries(defaults)) {
    const control = controls.get(name);
    if (!control || edited.has(name)) continue;
    const text = typeof value === "object" ? JSON.stringify(value) : value;
    control.value = text === "{}" || value === null ? "" : text;
    control.title = `The server's default (${source})`;
  }
}

/** Token ids belong to one model. Returns the names of the options that held some. */
export function clearTokenIds() {
  const names = TOKEN_ID_OPTIONS.filter((name) => controls.get(name).value);
  for (const name of names) fill(controls.get(name), "");
  return names;
}

function parse(name, text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
}

/** The request's fields, each as JSON text. An empty control is left to the server.
 * Throws an error that names the control at fault. */
export function readOptions() {
  const options = {};
  for (const [name, control] of controls) {
    if (!control.checkValidity()) throw new Error(`${name}: ${control.validationMessage}`);
    const text = control.value.trim();
    if (control.type === "checkbox") {
      if (control.checked !== control.defaultChecked) options[name] = String(control.checked);
    } else if (text && control.type === "text") {
      parse(name, control.value);
      options[name] = text;
    } else if (text) {
      options[name] = JSON.stringify(control.type === "number" ? Number(text) : text);
    }
  }
  const text = byId("constraint").value;
  if (!text.trim()) return options;
  if (byId("constraint-kind").value === "regex") {
    return { ...options, structured_outputs: jsonObject({ regex: JSON.stringify(text) }) };
  }
  return { ...options, ...schemaFields(text.trim(), parse("The schema", text.trim())) };
}
