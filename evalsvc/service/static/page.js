// What every signed-in page does: it follows the server, and says when it cannot.
import { Down, SignedOut, request } from "./server.js";

const REFRESH_MS = 1000;
const PATIENCE_MS = 8000;
const KEPT_ATTRIBUTES = ["open", "disabled"];
const notice = document.querySelector("#notice");
const live = [...document.querySelectorAll("[data-live]")];
const here = () => location.pathname + location.search + location.hash;

// Changes only what differs, so that focus, scrolling, ticks and selected text all stay.
function update(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (KEPT_ATTRIBUTES.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const key = (node) => node.id || node.nodeName;
  const wanted = [...fresh.childNodes], keys = new Set(wanted.map(key));
  for (const child of [...old.childNodes]) if (!keys.has(key(child))) child.remove();
  wanted.forEach((child, index) => {
    const there = old.childNodes[index] ?? null;
    if (there && key(there) === key(child)) update(there, child);
    else old.insertBefore(child, there);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function parsed(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  page.querySelectorAll("[data-live]").forEach(dropBlankRows);
  return page;
}

// Blank text between rows would not stay in step with rows that come and go.
function dropBlankRows(region) {
  for (const body of region.querySelectorAll("tbody")) body.replaceChildren(...body.children);
}

let asked = 0;

export async function refresh() {
  const turn = ++asked, signal = AbortSignal.timeout(PATIENCE_MS);
  try {
    const response = await request(live.length ? here() : "/health", { signal });
    const page = parsed(await response.text());
    if (turn !== asked) return;
    for (const region of live) update(region, page.getElementById(region.id));
    document.dispatchEvent(new Event("refreshed"));
    showNotice("");
  } catch (error) {
    if (error instanceof SignedOut) location.replace(`/login?${new URLSearchParams({ next: here() })}`);
    else if (error instanceof Down) showNotice("The server is down, so this page may be out of date. Unfinished jobs go on when it starts again.");
    else showNotice(error.message);
  }
}

function showNotice(text) {
  if (notice.textContent !== text) notice.textContent = text;
  document.body.classList.toggle("down", Boolean(text));
}

async function follow() {
  if (!document.hidden) await refresh();
  setTimeout(follow, REFRESH_MS);
}

function act(path, method, then) {
  request(path, { method }).then(then, (error) => showNotice(error.message));
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset.cancel) act(`/api/jobs/${target.dataset.cancel}/cancel`, "POST", refresh);
  if (target.id === "sign-out") act("/session", "DELETE", () => location.assign("/login"));
});
// A sign-in link that is pasted into this tab comes back to this page.
addEventListener("pageshow", () => sessionStorage.setItem("next", here()));
addEventListener("hashchange", () => sessionStorage.setItem("next", here()));
live.forEach(dropBlankRows);
setTimeout(follow, REFRESH_MS);
