// Keeps each part of a page that is marked `data-live` current.

const REFRESH_MS = 3000;
const FOCUSABLE = "a, button, summary, [tabindex]";

export async function fetchPage(url, options) {
  const response = await fetch(url, { signal: AbortSignal.timeout(30_000), ...options });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { response, page };
}

// Says why a page was not brought up to date. With no response, the request itself failed.
export function showStale(response) {
  let why = "The server isn't answering.";
  if (response?.status === 429) why = "Too many requests were made, and it will catch up by itself.";
  else if (response?.status === 404) why = "What it shows no longer exists.";
  else if (response?.status < 400 || [401, 403].includes(response?.status)) why = "Your sign-in has ended.";
  else if (response) why = "The server answered with an error.";
  const place = document.getElementById("why-stale");
  if (place.textContent !== why) place.textContent = why;
  show("stale", true);
}

function isInUse(region) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && region.contains(selection.anchorNode);
  return isSelected || region.querySelector("dialog[open]");
}

// Describes a control by what it acts on, so that the focus never moves to another row's.
function purpose(control) {
  const target = control.getAttribute("href") ?? control.dataset.opens ?? control.form?.action;
  return [control.tagName, control.parentElement.closest("[id]").id, target].join();
}

function replace(region, fresh) {
  for (const { id, open } of region.querySelectorAll("details[id]")) {
    fresh.ownerDocument.getElementById(id)?.toggleAttribute("open", open);
  }
  for (const once of fresh.querySelectorAll("[name=once]")) {
    once.value = document.querySelector("main").dataset.once;
  }
  if (region.isEqualNode(fresh)) return;
  const focused = region.contains(document.activeElement) && purpose(document.activeElement);
  region.replaceWith(fresh);
  if (!focused) return;
  const same = [...fresh.querySelectorAll(FOCUSABLE)].find((each) => purpose(each) === focused);
  if (!same) fresh.tabIndex = -1;
  (same ?? fresh).focus({ preventScroll: true });
}

async function refresh(address) {
  const { response, page } = await fetchPage(address);
  // The session has ended or is another one, or what the page shows is gone.
  const [own, theirs] = [document, page].map((each) => each.querySelector("[name=csrf]")?.value);
  const isOver = [401, 403, 404].includes(response.status) || response.redirected || (response.ok && own !== theirs);
  // A secret waits to be copied.
  if (isOver && !document.querySelector("[data-secret]")) location.reload();
  if (isOver || !response.ok) return showStale(response);
  let isPaused = false;
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (isInUse(region)) isPaused = true;
    // A click is lost if its element goes before the button is up.
    else if (fresh && !region.matches(":active")) replace(region, fresh);
  }
  show("paused", isPaused);
  show("stale", false);
}

function show(id, isShown) {
  document.getElementById(id)?.toggleAttribute("hidden", !isShown);
}

export function keepCurrent(address) {
  setTimeout(async () => {
    if (!document.hidden) await refresh(address).catch(() => showStale());
    keepCurrent(address);
  }, REFRESH_MS);
}
