// Refreshes an order form's estimate and prices from the server. Every page also works without this script.

const form = document.querySelector("form[data-refresh]");
let timer, pendingRequest;

async function refreshRegions() {
  pendingRequest?.abort();
  pendingRequest = new AbortController();
  let html;
  try {
    const response = await fetch(`${form.action}?${new URLSearchParams(new FormData(form))}`, { signal: pendingRequest.signal });
    if (!response.ok) return;
    html = await response.text();
  } catch {
    return; // superseded or offline: the review shows the real price either way
  }
  const latestPage = new DOMParser().parseFromString(html, "text/html");
  const focused = document.activeElement?.id;
  for (const region of form.querySelectorAll("[data-live]")) {
    const { innerHTML, childNodes } = latestPage.getElementById(region.id);
    if (innerHTML !== region.innerHTML) region.replaceChildren(...childNodes);
  }
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

form?.addEventListener("input", ({ target }) => {
  // A response for the previous form state must not overwrite this change.
  pendingRequest?.abort();
  if (target.name === "model") Object.assign(form.elements.units, target.dataset);
  clearTimeout(timer);
  timer = setTimeout(refreshRegions, 150);
});

form?.addEventListener("click", ({ target }) => {
  if (!target.dataset.units) return;
  form.elements.units.value = target.dataset.units;
  form.elements.units.focus();
  refreshRegions();
});
