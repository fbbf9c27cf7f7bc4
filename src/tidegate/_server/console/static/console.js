// Dialogs, copying, and the parts of a page that keep themselves current.

const REFRESH_MS = 3000;
const address = document.querySelector("[data-address]")?.dataset.address;

// Reloading then neither sends a form again nor repeats its notice.
if (address) history.replaceState(null, "", address + location.hash);

const refused = document.querySelector("dialog[data-refused]");
refused?.showModal();
refused?.querySelector("[aria-invalid]")?.focus();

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

// A double click must not create two keys.
let isSending = false;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (isSending) event.preventDefault();
  isSending = true;
  setTimeout(() => (isSending = false), REFRESH_MS);
});

async function copy(element, button) {
  getSelection().selectAllChildren(element);
  try {
    await navigator.clipboard.writeText(element.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected: copy it by hand"; // The clipboard needs TLS or localhost.
  }
}

export async function fetchPage(url, options) {
  const response = await fetch(url, { signal: AbortSignal.timeout(30_000), ...options });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { response, page };
}

function isInUse(region) {
  const selection = getSelection();
  return (
    region.matches(":active") || // A click is lost if its element goes before the button is up.
    region.querySelector(":focus-visible, dialog[open]") ||
    (!selection.isCollapsed && region.contains(selection.anchorNode))
  );
}

function replace(region, fresh) {
  for (const { id } of region.querySelectorAll("details[id][open]")) {
    fresh.ownerDocument.getElementById(id)?.setAttribute("open", "");
  }
  if (!region.isEqualNode(fresh)) region.replaceWith(fresh);
}

async function refresh() {
  const { response, page } = await fetchPage(address);
  // The session has ended, or what the page shows is gone.
  if (response.redirected || response.status === 404) location.reload();
  if (!response.ok) return false;
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (fresh && !isInUse(region)) replace(region, fresh);
  }
  return true;
}

async function keepCurrent() {
  if (!document.hidden) document.getElementById("stale").hidden = await refresh().catch(() => false);
  setTimeout(keepCurrent, REFRESH_MS);
}

if (document.querySelector("[data-live]:not(#metering)")) setTimeout(keepCurrent, REFRESH_MS);
