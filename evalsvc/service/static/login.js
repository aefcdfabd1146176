const field = document.querySelector("#token");

async function signIn(token) {
  const headers = { authorization: `Bearer ${token.trim()}` };
  const response = await fetch("/session", { method: "POST", headers }).catch(() => null);
  if (response?.ok) location.replace("/");
  else document.querySelector("[role=alert]").textContent = "That is not this server's token.";
}

field.form.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(field.value);
});

// The printed link has the token after a #, which no server or proxy is sent.
if (location.hash) {
  const token = location.hash.slice(1);
  history.replaceState(null, "", "/login");
  signIn(token);
}
