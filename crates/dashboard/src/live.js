// @ts-check
// Reloads the `.live` elements of a page when the cluster or the filter changes. Pages work without it.

const { url = "", changes = "" } = document.body.dataset;
/** @type {HTMLFormElement | null} */
const filter = document.querySelector("form.filter");
/** @type {EventSource | undefined} */
let events;
/** @type {Promise<void>} */
let lastReload = Promise.resolve();
let isReloadQueued = false;

/** @param {boolean} isOffline @returns {void} */
function setOffline(isOffline) {
  document.body.classList.toggle("is-offline", isOffline);
}

/** @returns {Promise<void>} */
async function reloadLiveElements() {
  isReloadQueued = false;
  const response = await fetch(url + location.search);
  const latestDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const element of document.querySelectorAll(".live")) {
    const replacement = latestDocument.getElementById(element.id);
    // An unchanged element keeps its focus and selection.
    if (replacement && !replacement.isEqualNode(element)) element.replaceWith(replacement);
  }
  setOffline(events?.readyState !== EventSource.OPEN);
}

/** Serializes requests, so that the last response is the newest. @returns {void} */
function queueReload() {
  if (isReloadQueued) return;
  isReloadQueued = true;
  lastReload = lastReload.then(reloadLiveElements).catch(() => setOffline(true));
}

/** All tabs share six connections to one host, so a hidden tab closes its event stream. @returns {void} */
function subscribeToChanges() {
  events?.close();
  if (document.hidden) return;
  events = new EventSource(changes);
  events.onmessage = queueReload;
  events.onerror = () => setOffline(true);
}

/** @returns {void} */
function applyFilter() {
  if (!filter) return;
  const fields = [...new FormData(filter)].filter(([, value]) => value);
  const query = new URLSearchParams(fields.map(([name, value]) => [name, String(value)]));
  if (`${query}` === `${new URLSearchParams(location.search)}`) return;
  history.replaceState(null, "", `${url}?${query}`);
  queueReload();
}

filter?.addEventListener("input", applyFilter);
filter?.addEventListener("change", applyFilter);
// The user may have edited the filter before this script ran.
applyFilter();
document.addEventListener("visibilitychange", subscribeToChanges);
subscribeToChanges();
