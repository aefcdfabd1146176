// The buttons under the list of runs, which need some of them ticked.
const list = document.querySelector("#run-list");

function enableButtons() {
  const chosen = list.querySelectorAll("[name=run]:checked").length;
  list.querySelector("#compare").disabled = chosen !== 2;
  list.querySelector("#report").disabled = chosen === 0;
}

list.addEventListener("change", enableButtons);
document.addEventListener("refreshed", enableButtons);
addEventListener("pageshow", enableButtons);
enableButtons();
