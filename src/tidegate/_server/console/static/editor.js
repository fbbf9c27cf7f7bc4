// The policy editor: line numbers, and a review of the draft as it is typed.

import "./console.js";
import { discard, draftOfAnotherTab, fill, save } from "./drafts.js";
import { fetchPage, showStale } from "./live.js";

const PAUSE_MS = 400;
const [form, draft, gutter, review, stale, signedOut, offer] = (
  ["editor", "draft", "gutter", "review", "stale", "signed-out", "other-draft"]
).map((id) => document.getElementById(id));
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

async function fetchReview() {
  const send = () => fetchPage(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
  const answer = await send();
  if (answer.response.status !== 403) return answer;
  // The operator has signed in again in another tab, which changed the token that forms need.
  const { value } = (await fetchPage(form.action)).page.querySelector("[name=csrf]");
  for (const field of document.getElementsByName("csrf")) field.value = value;
  return send();
}

async function reviewDraft() {
  const sent = draft.value;
  const answer = await fetchReview().catch(() => null);
  if (draft.value !== sent) return;
  const fresh = answer?.page.getElementById("review");
  signedOut.hidden = !answer?.response.redirected;
  if (fresh || !signedOut.hidden) stale.hidden = true;
  else showStale(answer?.response);
  if (!fresh) return void (timer = setTimeout(reviewDraft, 10 * PAUSE_MS));
  form.elements.base.value = answer.page.querySelector("[name=base]").value;
  review.replaceChildren(...fresh.childNodes);
  review.ariaBusy = null;
  forgetIfUnchanged();
  numberLines();
}

function forgetIfUnchanged() {
  if (!review.querySelector("[data-unchanged]")) return;
  discard(form);
  form.querySelector("[data-restored]")?.remove();
}

function reviewSoon(pause) {
  // Only a draft whose changes are on the screen can be applied.
  review.ariaBusy = "true";
  review.querySelector("button")?.setAttribute("disabled", "");
  review.querySelector("[data-unchanged]")?.replaceChildren("Reviewing…");
  numberLines();
  clearTimeout(timer);
  timer = setTimeout(reviewDraft, pause);
}

draft.addEventListener("scroll", () => (gutter.scrollTop = draft.scrollTop));
draft.addEventListener("input", () => {
  offer.hidden = true;
  reviewSoon(PAUSE_MS);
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

const other = draftOfAnotherTab(form);
offer.hidden = !other;
offer.querySelector("button").addEventListener("click", () => {
  fill(form, other);
  save(form);
  offer.hidden = true;
  reviewSoon(0);
});

if (form.querySelector("[data-restored]")) reviewSoon(0);
else if ("returned" in form.dataset) forgetIfUnchanged();
numberLines();
