// The SQL box. The server sends a page of rows at a time, and each value as text.
import { guarded, request } from "./server.js";

const PAGE_ROWS = 100;
const form = document.querySelector("#sql-form");
const [alert, note, table, previous, next, download] =
  ["sql-error", "sql-note", "answer", "sql-previous", "sql-next", "sql-download"]
    .map((id) => document.getElementById(id));
let shown = null;

function ask(path, question) {
  const headers = { "content-type": "application/json" };
  return request(path, { method: "POST", headers, body: JSON.stringify(question) });
}

function addRow(section, tag, values) {
  const row = section.insertRow();
  for (const value of values) {
    const cell = row.appendChild(document.createElement(tag));
    cell.title = cell.textContent = value ?? "NULL";
    cell.classList.toggle("muted", value === null);
  }
}

async function show(sql, offset) {
  note.textContent = "Running";
  try {
    const response = await ask("/api/sql", { sql, offset, limit: PAGE_ROWS, as_text: true });
    const { columns, rows, truncated } = await response.json();
    table.replaceChildren();
    addRow(table.createTHead(), "th", columns);
    const body = table.createTBody();
    for (const row of rows) addRow(body, "td", row);
    const [first, last] = [offset + 1, offset + rows.length].map((n) => n.toLocaleString("en"));
    note.textContent = offset || truncated ? `Rows ${first} to ${last}${truncated ? "; there are more" : ""}` :
      `${last} row${rows.length === 1 ? "" : "s"}`;
    shown = { sql, offset, truncated };
  } catch (error) {
    note.textContent = "";
    shown = null;
    throw error;
  } finally {
    table.parentElement.hidden = !shown;
    previous.hidden = !shown?.offset;
    next.hidden = !shown?.truncated;
  }
}

async function save() {
  const response = await ask("/api/sql.csv", { sql: form.elements.sql.value });
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: "query.csv" }).click();
  URL.revokeObjectURL(href);
}

form.addEventListener("submit", guarded(form, alert, () => show(form.elements.sql.value, 0)));
previous.addEventListener("click", guarded(form, alert, () => show(shown.sql, shown.offset - PAGE_ROWS)));
next.addEventListener("click", guarded(form, alert, () => show(shown.sql, shown.offset + PAGE_ROWS)));
download.addEventListener("click", guarded(form, alert, save));
