// Dialogs, copying, and what a page does when it is left and returned to.

import { keepDrafts } from "./drafts.js";
import { keepCurrent } from "./live.js";

const RESEND_MS = 10_000;
const address = document.querySelector("[data-address]")?.dataset.address;
const asked = document.getElementById(location.hash.slice(1));

// Reloading then neither sends a form again nor repeats its notice.
const isDialogAsked = asked instanceof HTMLDialogElement;
if (address) history.replaceState(null, "", address + (isDialogAsked ? "" : location.hash));

const unfinished = keepDrafts();
(unfinished?.closest("dialog") ?? (isDialogAsked ? asked : null))?.showModal();
unfinished?.querySelector("[aria-invalid], [data-effects]")?.focus();

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  const { opens, closes, copies } = button?.dataset ?? {};
  if (opens) document.getElementById(opens).showModal();
  if (closes !== undefined) button.closest("dialog").close();
  if (copies) copy(document.getElementById(copies), button);
  if (!target.closest(".menu")) document.querySelector(".menu[open]")?.removeAttribute("open");
});

document.addEventListener("keydown", ({ key }) => {
  const menu = document.querySelector(".menu[open]");
  if (key === "Escape" && menu) {
    menu.open = false;
    menu.querySelector("summary").focus();
  }
});

// The effects that a form shows are those of the values that it had.
document.addEventListener("input", ({ target: { form } }) => {
  const effects = form?.querySelector("[data-effects]");
  if (!effects) return;
  effects.remove();
  form.elements.confirmed.value = "";
  const button = form.querySelector("button[data-label]");
  button.textContent = button.dataset.label;
});

// A key that is pasted into a search is cut to its hint, so that no address or log holds it.
document.addEventListener("submit", ({ target }) => {
  for (const field of target.querySelectorAll("[type=search]")) {
    field.value = field.value.replace(/^\s*(tg_[a-z]+_)\w{36}(\w{4})\s*$/, "$1…$2");
  }
});

// The server refuses a second submission, but its answer would replace one that shows a secret.
let isSending = false;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (isSending) event.preventDefault();
  isSending = true;
  setTimeout(() => (isSending = false), RESEND_MS);
});

// The back/forward cache would show a page as it was: with its secret, or after signing out.
addEventListener("pagehide", ({ persisted }) => persisted && document.body.replaceChildren());
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

async function copy(element, button) {
  try {
    await navigator.clipboard.writeText(element.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(element);
    button.textContent = "Selected: copy it by hand"; // The clipboard needs TLS or localhost.
  }
}

if (document.querySelector('[data-live=""]')) keepCurrent(address);
