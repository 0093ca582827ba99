export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes. Nothing on this page is ever parsed as HTML. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
