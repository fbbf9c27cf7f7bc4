// The policy editor: line numbers, and a review of the draft as it is typed.

import "./console.js";
import { fetchPage } from "./live.js";

const PAUSE_MS = 400;
const [form, draft, gutter, review, stale] = ["editor", "draft", "gutter", "review", "stale"].map(
  (id) => document.getElementById(id),
);
let timer;

function numberLines() {
  const invalid = new Set([...review.querySelectorAll("[data-line]")].map((a) => +a.dataset.line));
  const numbers = new DocumentFragment();
  draft.value.split("\n").forEach((_, index) => {
    const number = numbers.appendChild(document.createElement("div"));
    number.textContent = index + 1;
    number.classList.toggle("invalid", invalid.has(index + 1));
  });
  gutter.replaceChildren(numbers);
  gutter.scrollTop = draft.scrollTop;
}

async function reviewDraft() {
  const sent = draft.value;
  const body = new URLSearchParams(new FormData(form));
  const answer = await fetchPage(form.action, { method: "POST", body }).catch(() => null);
  if (draft.value !== sent) return;
  const fresh = answer?.page.getElementById("review");
  stale.hidden = Boolean(fresh);
  if (!fresh) return;
  review.replaceChildren(...fresh.childNodes);
  review.ariaBusy = null;
  numberLines();
}

draft.addEventListener("scroll", () => (gutter.scrollTop = draft.scrollTop));

draft.addEventListener("input", () => {
  // Only a draft whose changes are on the screen can be applied.
  review.ariaBusy = "true";
  review.querySelector("button")?.setAttribute("disabled", "");
  numberLines();
  clearTimeout(timer);
  timer = setTimeout(reviewDraft, PAUSE_MS);
});

review.addEventListener("click", (event) => {
  const line = +event.target.dataset.line;
  if (!line) return;
  event.preventDefault();
  const lines = draft.value.split("\n").slice(0, line);
  const end = lines.join("\n").length;
  draft.focus();
  draft.setSelectionRange(end - lines.at(-1).length, end);
  draft.scrollTop = (line - 4) * gutter.firstChild.offsetHeight;
});

numberLines();
