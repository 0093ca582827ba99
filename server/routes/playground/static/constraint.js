// Turns what is pasted as a schema into the request field that enforces it.
import { jsonObject } from "./api.js";

const FORMAT_TYPES = ["json_object", "json_schema", "regex_schema", "structural_tag"];
// No keyword of JSON Schema has these names, so a schema that sits under one constrains nothing.
const HOLDERS = ["response_format", "format", "text", "function", "parameters", "input_schema"];

/** `value` is `text`, parsed. OpenAI's wrappers go whole, and the server takes the schema out. */
export function schemaFields(text, value) {
  const keys = Object.keys(value ?? {});
  const isBare = value?.type === undefined && !keys.includes("properties");
  if (keys.includes("schema") && (isBare || value.type === "json_schema")) {
    return { response_format: jsonObject({ type: '"json_schema"', json_schema: text }) };
  }
  if (FORMAT_TYPES.includes(value?.type)) return { response_format: text };
  if (isBare && keys.includes("json_schema")) {
    return { response_format: text.replace("{", '{"type":"json_schema",') };
  }
  if (keys.length === 1 && keys[0] === "response_format") {
    const inner = text.slice(text.indexOf(":") + 1, text.lastIndexOf("}"));
    return schemaFields(inner, value.response_format);
  }
  const holder = HOLDERS.find((key) => value?.[key] instanceof Object);
  if (holder && (isBare || value.type === "function")) {
    throw new Error(`This is not a schema. Paste only the schema that is under "${holder}".`);
  }
  return { structured_outputs: jsonObject({ json: text }) };
}
