// Adds the filter, the search and the copy buttons. The page is whole without them.
"use strict";
const $ = (selector) => document.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const anchorOf = (element) => element.querySelector("a").hash.slice(1);
const FEW = 60; // So few matches are unfolded at once.

// The list of all findings is the index. The matrix has its rows in the same order.
let groups;
function index() {
  const rows = all(".matrix tbody tr");
  return all("#findings details").map((details, i) => {
    const summary = details.firstElementChild;
    const name = summary.textContent.slice(0, -summary.lastElementChild.textContent.length);
    const findings = all("p", details).map((line) => {
      const text = [name, ...[...line.childNodes].map((node) => node.textContent)].join(" ");
      return { line, text: text.replaceAll("\u00a0", " ").toLowerCase(), anchor: anchorOf(line) };
    });
    return { details, findings, row: rows[i] };
  });
}

function show(element, shown) {
  if (element && element.hidden === shown) element.hidden = !shown;
}

function filter() {
  groups ??= index();
  const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const kind = $("#kind").value;
  const active = Boolean(words.length || kind);
  const matches = new Set();
  for (const { details, findings, row } of groups) {
    const before = matches.size;
    for (const { line, text, anchor } of findings) {
      const match = (!kind || line.className === kind) && words.every((word) => text.includes(word));
      show(line, match);
      if (match) matches.add(anchor);
    }
    show(details, matches.size > before);
    show(row, matches.size > before);
  }
  for (const { details } of groups) {
    const open = active && !details.hidden && matches.size <= FEW;
    if (details.open !== open) details.open = open;
  }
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
