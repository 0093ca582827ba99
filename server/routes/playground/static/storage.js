// What outlives a reload. It is the tab's session storage, so tabs do not overwrite each other,
// and neither the API key nor the chat is left behind for the browser's next user.
const slot = (name) => `tokenloom:${location.pathname}:${name}`;

/** Returns whether it was stored. A browser may forbid storage, and it gives only a few MB. */
export function store(name, value) {
  try {
    sessionStorage.setItem(slot(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** Returns `read` of the stored value, or undefined if there is none or `read` throws on it. */
export function load(name, read) {
  try {
    return read(JSON.parse(sessionStorage.getItem(slot(name))));
  } catch {
    return undefined;
  }
}

export function checkString(value) {
  if (typeof value !== "string") throw new TypeError("not a string");
  return value;
}

/** Gives a control its stored value, and stores each edit. Returns whether it had a value. */
export function remember(control) {
  const name = `control:${control.name || control.id}`;
  const property = control.type === "checkbox" ? "checked" : "value";
  control.addEventListener("input", () => store(name, control[property]));
  return load(name, (value) => {
    const before = control[property];
    if (typeof value !== typeof before) return false;
    // A control changes a value that it cannot hold, such as a choice that it does not offer.
    control[property] = value;
    if (control[property] === value) return true;
    control[property] = before;
    return false;
  });
}

/** Changes a control's text as the user would, so that the change is stored. */
export function fill(control, text) {
  control.value = text;
  control.dispatchEvent(new Event("input", { bubbles: true }));
}
