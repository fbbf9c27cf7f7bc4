// Keeps what is typed into a form, for this tab, until the server has answered it.
//
// A draft holds its form's hidden fields too. So it stays tied to the state that it was typed
// against, and a form that was accepted without an answer is still known as a repeat.

const PREFIX = "draft ";
const SENT = "sent draft";

const keyOf = (form) => PREFIX + (form.dataset.draft ?? `${location.pathname} ${form.dataset.form}`);

export function valuesOf(form) {
  const values = Object.fromEntries(new FormData(form));
  delete values.csrf;
  delete values.confirmed;
  return values;
}

export function fill(form, values) {
  for (const [name, value] of Object.entries(values)) {
    const field = form.elements.namedItem(name);
    if (field) field.value = value;
  }
}

export function save(form) {
  try {
    sessionStorage.setItem(keyOf(form), JSON.stringify(valuesOf(form)));
    onbeforeunload = null;
  } catch {
    onbeforeunload = (event) => event.preventDefault(); // There is no room, so leaving loses it.
  }
}

export function discard(form) {
  sessionStorage.removeItem(keyOf(form));
}

function restore(form) {
  const draft = sessionStorage.getItem(keyOf(form));
  if (!draft) return false;
  fill(form, JSON.parse(draft));
  const note = document.createElement("p");
  Object.assign(note, { className: "banner plain", role: "status" });
  note.textContent = "This is what you had typed. It has not been saved.";
  note.dataset.restored = "";
  form.prepend(note);
  return true;
}

// Returns the form that the server sent back, or else one whose draft was restored.
export function keepDrafts() {
  const main = document.querySelector("main[data-address]");
  if (!main) return null;
  if ("answer" in main.dataset) sessionStorage.removeItem(sessionStorage.getItem(SENT));
  sessionStorage.removeItem(SENT);

  const formOf = ({ target }) => target.closest("form[data-form]");
  document.addEventListener("input", (event) => formOf(event) && save(formOf(event)));
  document.addEventListener("submit", (event) => {
    onbeforeunload = null;
    if (formOf(event)) sessionStorage.setItem(SENT, keyOf(event.target));
    if ("signsOut" in event.target.dataset) for (const each of [sessionStorage, localStorage]) each.clear();
  });
  const onClose = ({ target }) => target.querySelectorAll("form[data-form]").forEach(discard);
  document.addEventListener("close", onClose, { capture: true });

  const returned = document.querySelector("form[data-returned]");
  if (returned?.querySelector("input:not([type=hidden]), select, textarea")) save(returned);
  const others = [...document.querySelectorAll("form[data-form]:not([data-returned])")];
  const restored = others.filter(restore);
  return returned ?? restored.find((form) => form.closest("dialog"));
}
