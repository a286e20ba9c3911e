// Adds the filter, the search and the copy buttons. The page is whole without them.
"use strict";
const $ = (selector) => document.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const anchorOf = (element) => element.querySelector("a").getAttribute("href").slice(1);
const FEW = 60; // So few matches are unfolded at once.

// The list of all findings is the index, read at the first search.
let folds;
function index() {
  return all("#findings details").map((details) => {
    const lines = all("p", details).map((line) => {
      const text = [...line.childNodes].map((node) => node.textContent).join(" ");
      return { line, text: text.replaceAll("\u00a0", " ").toLowerCase(), anchor: anchorOf(line) };
    });
    return { details, lines };
  });
}

function show(element, shown) {
  if (element.hidden === shown) element.hidden = !shown;
}

function filter() {
  folds ??= index();
  const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const kind = $("#kind").value;
  const active = Boolean(words.length || kind);
  const matches = new Set();
  const rows = new Set();
  for (const { details, lines } of folds) {
    const kept = lines.map(({ line, text }) => (!kind || line.className === kind) && words.every((w) => text.includes(w)));
    show(details, kept.includes(true));
    for (const [i, { line, anchor }] of details.hidden ? [] : lines.entries()) {
      show(line, kept[i]);
      if (!kept[i]) continue;
      matches.add(anchor);
      rows.add(Number(line.dataset.row));
    }
  }
  for (const { details } of folds) details.open = active && !details.hidden && matches.size <= FEW;
  all(".matrix tbody tr").forEach((row, i) => show(row, rows.has(i)));
  for (const card of all("article")) show(card, [card, ...all(".triage", card)].some(({ id }) => matches.has(id)));
  for (const row of all(".rates tbody tr")) show(row, matches.has(anchorOf(row)));
  $("#count").value = active ? `${matches.size.toLocaleString("en")} found` : "";
}

// A link leads to its finding even when that is folded or filtered away.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) {
    $("#search").value = $("#kind").value = "";
    filter();
  }
  target.closest("details")?.setAttribute("open", "");
  target.scrollIntoView();
}

for (const command of all(".command")) {
  const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
  button.onclick = async () => {
    getSelection().selectAllChildren(command); // Over plain HTTP there is no clipboard, and this is all that happens.
    await navigator.clipboard?.writeText(command.textContent).then(() => (button.textContent = "Copied"), () => {});
  };
  command.after(button);
}
for (const control of all("#search, #kind")) {
  control.oninput = () => {
    filter();
    if ($("#matrix").getBoundingClientRect().top < 0) $("#matrix").scrollIntoView();
  };
}
$("#controls").hidden = false;
addEventListener("hashchange", () => reveal(location.hash));
addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && reveal(location.hash));
reveal(location.hash);
