// The form that starts jobs. It is emptied once they are accepted, so nothing carries over unseen.
import { refresh } from "./page.js";
import { guarded, request } from "./server.js";

const form = document.querySelector("#upload-form");
const alert = document.querySelector("#upload-error");
const controls = [...form.querySelectorAll("[name]")];
const { checkpoint } = form.elements;
const sent = new Map();

function valuesOf(control) {
  if (control.type === "file") return [...control.files];
  if (control.type === "checkbox") return control.checked ? ["true"] : [];
  return control.value.split("\n").map((line) => line.trim()).filter(Boolean);
}

function setValues(control, values) {
  if (control.type === "file") {
    const transfer = new DataTransfer();
    for (const file of values) transfer.items.add(file);
    control.files = transfer.files;
  } else if (control.type === "checkbox") control.checked = values.length > 0;
  else control.value = values.join("\n");
}

const isSet = (control) => valuesOf(control).length > 0;
const isGate = () => controls.some((control) => "gate" in control.dataset && isSet(control));

// A closed section must not hide what it will send.
function showWhatIsSet() {
  for (const section of form.querySelectorAll("details")) {
    const set = [...section.querySelectorAll("[name]")].filter(isSet);
    const labels = new Set(set.map((control) => control.dataset.label));
    section.querySelector("summary .badge").textContent = [...labels].join(", ");
  }
  form.querySelector("#start").textContent = isGate() ? "Start the gate" : "Start";
}

function markFieldsNamedIn(message) {
  for (const control of controls) {
    const named = message.includes(`“${control.dataset.label}”`);
    control.ariaInvalid = named || null;
    if (named) control.closest("details")?.setAttribute("open", "");
  }
}

async function send(route) {
  const values = new Map(controls.map((control) => [control, valuesOf(control)]));
  const files = values.get(checkpoint);
  const jobs = route === "selections" ? [files] : files.map((file) => [file]);
  for (const [index, uploads] of jobs.entries()) {
    const own = new Map(values).set(checkpoint, uploads), body = new FormData();
    const name = uploads.length > 1 ? `${uploads.length} files` : uploads[0].name;
    for (const [control, given] of own) for (const value of given) body.append(control.name, value);
    form.querySelector("[role=status]").textContent = `Sending ${name}`;
    const response = await request(`/api/${route}`, { method: "POST", body }).catch((error) => {
      throw jobs.length > 1 ? new Error(`${name}: ${error.message}`) : error;
    });
    sent.set((await response.json()).job_id, own);
    setValues(checkpoint, jobs.slice(index + 1).flat()); // a second try sends only what is left
  }
  form.reset();
}

form.addEventListener("submit", guarded(form, alert, async ({ submitter }) => {
  markFieldsNamedIn("");
  try {
    await send(submitter.dataset.route ?? (isGate() ? "gates" : "evaluations"));
  } catch (error) {
    markFieldsNamedIn(error.message);
    throw error;
  } finally {
    form.querySelector("[role=status]").textContent = "";
    showWhatIsSet();
    refresh();
  }
}));
// The second click of a double click would meet an emptied form.
form.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.type === "submit") event.preventDefault();
});
form.addEventListener("input", showWhatIsSet);
addEventListener("pageshow", showWhatIsSet);

// The server deletes an upload when its job ends, so only this tab can send it again.
document.addEventListener("refreshed", () => {
  for (const button of document.querySelectorAll("[data-resend]")) {
    button.disabled = !sent.has(button.dataset.resend);
  }
});
document.addEventListener("click", ({ target }) => {
  if (!target.dataset.resend) return;
  for (const [control, values] of sent.get(target.dataset.resend)) setValues(control, values);
  markFieldsNamedIn(target.closest("tr").textContent);
  showWhatIsSet();
  (form.querySelector("[aria-invalid=true]") ?? checkpoint).focus();
});
