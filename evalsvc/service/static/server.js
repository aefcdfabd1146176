// Requests to the server. Each failure becomes an error whose message a person can act on.
export class Down extends Error {}
export class SignedOut extends Error {}

const DOWN = "The server is not answering. Check that it is running.";

export async function request(path, { headers, ...options } = {}) {
  const response = await fetch(path, { ...options, headers: { "x-evalsvc-page": "1", ...headers } })
    .catch(() => Promise.reject(new Down(DOWN)));
  if (response.ok) return response;
  if (response.status === 401) throw new SignedOut("You are signed out. Reload, and sign in.");
  const { message } = await response.json().catch(() => ({}));
  if (message) throw new Error(message);
  if (response.status > 501) throw new Down(DOWN);
  throw new Error(`A proxy refused the request: ${response.status} ${response.statusText}.`);
}

// Shows what `work` throws in `alert`. A second call does nothing while the first is going.
export function guarded(element, alert, work) {
  return async (event) => {
    event.preventDefault();
    if (element.ariaBusy === "true") return;
    element.ariaBusy = "true";
    alert.textContent = "";
    await work(event).catch((error) => (alert.textContent = error.message));
    element.ariaBusy = "false";
  };
}
