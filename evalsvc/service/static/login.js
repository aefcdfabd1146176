// Signs in with a typed token, or with the one in the printed link, and goes to the page asked for.
import { SignedOut, guarded, request } from "./server.js";

const SHORTEST_TOKEN = 16;
const field = document.querySelector("#token");
const alert = document.querySelector("[role=alert]");
const asked = new URLSearchParams(location.search).get("next");

function goOn() {
  const wanted = new URL(sessionStorage.getItem("next") ?? "/", location.origin);
  location.replace(wanted.origin === location.origin ? wanted.href : "/");
}

async function signIn(token) {
  const wrong = new Error("That is not this server's token. Each start makes a new one.");
  if (!/^[!-~]+$/.test(token)) throw wrong;
  await request("/session", { method: "POST", headers: { authorization: `Bearer ${token}` } })
    .catch((error) => Promise.reject(error instanceof SignedOut ? wrong : error));
  goOn();
}

// The printed link has the token after a #, which no server or proxy is sent.
async function signInFromLink() {
  const token = location.hash.slice(1);
  history.replaceState(null, "", location.pathname + location.search);
  if (token) await signIn(token);
}

const hasToken = location.hash.length > SHORTEST_TOKEN;
if (asked) sessionStorage.setItem("next", asked + (hasToken ? "" : location.hash));
field.form.addEventListener("submit", guarded(field.form, alert, () => signIn(field.value.trim())));
addEventListener("hashchange", guarded(field.form, alert, signInFromLink));
if (hasToken) dispatchEvent(new Event("hashchange"));
// A link from another site, or from a report, arrives without the cookie that this request has.
else if (asked) request("/session", { method: "POST" }).then(goOn, () => {});
