const REFRESH_MS = 1000;
const $ = (selector) => document.querySelector(selector);

async function post(path, body, headers = {}) {
  const response = await fetch(path, {
    method: "POST",
    body,
    headers: { "x-evalsvc-page": "1", ...headers },
  }).catch(() => {
    throw new Error("The server did not answer. Check that it is running.");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.message);
  return answer;
}

function onSubmit(form, alert, send) {
  const button = form.querySelector("button");
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    alert.textContent = "";
    button.disabled = true;
    await send(new FormData(form)).catch((error) => (alert.textContent = error.message));
    button.disabled = false;
  });
}

onSubmit($("#upload-form"), $("#upload-error"), async (fields) => {
  for (const [name, value] of [...fields]) {
    if (value instanceof File ? !value.name : !value.trim()) fields.delete(name);
  }
  const gate = [...document.querySelectorAll("[data-rule]")].some(({ name }) => fields.has(name));
  await post(gate ? "/api/gates" : "/api/evaluations", fields);
  await showJobs();
});

onSubmit($("#sql-form"), $("#sql-error"), async (fields) => {
  const table = $("#answer");
  table.replaceChildren();
  const question = JSON.stringify({ sql: fields.get("sql") });
  const { columns, rows, truncated } = await post("/api/sql", question, {
    "content-type": "application/json",
  });
  addRow(table.createTHead(), "th", columns);
  const body = table.createTBody();
  for (const row of rows) addRow(body, "td", row);
  const count = `${rows.length.toLocaleString("en")} row${rows.length === 1 ? "" : "s"}`;
  $("#sql-note").textContent = truncated ? `The first ${count}; there are more.` : count;
});

function addRow(section, tag, values) {
  const row = section.appendChild(document.createElement("tr"));
  for (const value of values) {
    const cell = row.appendChild(document.createElement(tag));
    cell.textContent = typeof value === "string" ? value : JSON.stringify(value);
  }
}

const chosenRuns = () => [...document.querySelectorAll("[name=run]:checked")];

function enableButtons() {
  if (!$("#compare")) return;
  $("#compare").disabled = chosenRuns().length !== 2;
  $("#report").disabled = chosenRuns().length === 0;
}

async function showRuns() {
  const response = await fetch(location.search || "/");
  if (!response.ok) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const chosen = chosenRuns().map((box) => box.value);
  $("#run-list").replaceChildren(...page.querySelector("#run-list").children);
  for (const box of document.querySelectorAll("[name=run]")) {
    box.checked = chosen.includes(box.value);
  }
  enableButtons();
}

let shownJobs = null;
let shownReports = null;

async function showJobs() {
  const response = await fetch("/jobs");
  if (response.status === 401) location.replace("/login");
  const html = await response.text();
  if (!response.ok || html === shownJobs) return;
  $("#jobs").innerHTML = shownJobs = html;
  const reports = [...document.querySelectorAll("[data-run]")].join();
  if (shownReports !== null && reports !== shownReports) await showRuns();
  shownReports = reports;
}

async function followJobs() {
  // A server that is restarting answers again later.
  if (!document.hidden) await showJobs().catch(() => {});
  setTimeout(followJobs, REFRESH_MS);
}

$("#jobs").addEventListener("click", ({ target }) => {
  if (!target.dataset.cancel) return;
  post(`/api/jobs/${target.dataset.cancel}/cancel`).then(
    showJobs,
    (error) => ($("#upload-error").textContent = error.message),
  );
});
$("#run-list").addEventListener("change", enableButtons);
addEventListener("pageshow", enableButtons);
followJobs();
