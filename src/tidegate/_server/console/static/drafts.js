// Keeps what is typed into a form, for this tab, until the server has answered it.
//
// A draft holds its form's hidden fields too. So it stays tied to the state that it was typed
// against, and a form that was accepted without an answer is still known as a repeat.

const PREFIX = "tidegate draft ";
const SENT = "tidegate sent";

// Where an address doesn't say whose page it is, the page does.
const owner = document.querySelector("[data-owner]")?.dataset.owner ?? "";
const keyOf = ({ dataset }) => PREFIX + owner + (dataset.draft ?? `${location.pathname} ${dataset.form}`);

function valuesOf(form) {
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
    const draft = JSON.stringify(valuesOf(form));
    sessionStorage.setItem(keyOf(form), draft);
    // A form that names its draft holds enough work to outlast its tab.
    if (form.dataset.draft) localStorage.setItem(keyOf(form), draft);
    onbeforeunload = null;
  } catch {
    onbeforeunload = (event) => event.preventDefault(); // There is no room, so leaving loses it.
  }
}

function forget(key) {
  if (localStorage.getItem(key) === sessionStorage.getItem(key)) localStorage.removeItem(key);
  sessionStorage.removeItem(key);
}

function forgetAll() {
  for (const storage of [sessionStorage, localStorage]) {
    for (const key of Object.keys(storage)) if (key.startsWith(PREFIX)) storage.removeItem(key);
  }
}

export const discard = (form) => forget(keyOf(form));

export function draftOfAnotherTab(form) {
  return sessionStorage.getItem(keyOf(form)) ? null : JSON.parse(localStorage.getItem(keyOf(form)));
}

function restore(form) {
  const draft = sessionStorage.getItem(keyOf(form));
  if (!draft) return false;
  fill(form, JSON.parse(draft));
  const note = document.createElement("p");
  Object.assign(note, { className: "banner plain", role: "status" });
  note.textContent = "This is what you had typed. It has not been saved.";
  note.dataset.restored = "";
  if (!form.closest("dialog")) {
    const button = note.appendChild(document.createElement("button"));
    Object.assign(button, { type: "button", className: "quiet", textContent: "Discard it" });
    button.dataset.discards = "";
  }
  form.prepend(note);
  return true;
}

// Returns the form that the server sent back, or else one whose draft was restored.
export function keepDrafts() {
  // A page that only signs in or reports an error has not answered the form.
  if (!document.querySelector("[data-address], form[data-form]")) return null;
  if (document.querySelector("[data-answer]")) forget(sessionStorage.getItem(SENT));
  sessionStorage.removeItem(SENT);

  const formOf = ({ target }) => target.closest("form[data-form]");
  document.addEventListener("input", (event) => formOf(event) && save(formOf(event)));
  document.addEventListener("submit", (event) => {
    onbeforeunload = null;
    if (formOf(event)) sessionStorage.setItem(SENT, keyOf(event.target));
    if ("signsOut" in event.target.dataset) forgetAll();
  });
  document.addEventListener("click", (event) => {
    if (!event.target.matches("[data-discards]")) return;
    discard(formOf(event));
    location.reload();
  });
  const onClose = ({ target }) => target.querySelectorAll("form[data-form]").forEach(discard);
  document.addEventListener("close", onClose, { capture: true });

  const returned = document.querySelector("form[data-returned]");
  if (returned?.querySelector("input:not([type=hidden]), select, textarea")) save(returned);
  const others = [...document.querySelectorAll("form[data-form]:not([data-returned])")];
  const restored = others.filter(restore);
  return returned ?? restored.find((form) => form.closest("dialog"));
}
