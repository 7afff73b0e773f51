// The list of trials: filters, sorts and draws one page of the embedded table. The address holds the state.
"use strict";

{
  const PAGE_SIZE = 100;
  const FILTERS = ["task", "model", "agent", "variant", "outcome", "grade"];
  const FIELDS = ["q", ...FILTERS, "starred", "flagged", "sort", "reverse"].filter((name) => document.getElementById(name));
  const STATE = [...FIELDS, "page"];
  const TONES = { solved: "good", unsolved: "bad", invalid: "warn", pending: "" };
  const collator = new Intl.Collator("en", { numeric: true });
  const clock = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "short" }); // year first, local time
  const byId = (id) => document.getElementById(id);

  let source, table, columns;
  let flags = null; // by key: [findings, whether something could not be audited]
  let flagsAskedFor = null; // the `source` of the last request
  let flagsFailed = false;
  let state = firstState();

  function firstState() {
    const address = new URLSearchParams(location.search);
    const wanted = STATE.some((name) => address.has(name)) ? Object.fromEntries(address) : lemans.recall("filters");
    return Object.fromEntries(STATE.map((name) => [name, String(wanted?.[name] ?? "")]));
  }

  function saveState() {
    const address = new URL(location);
    for (const name of STATE) {
      address.searchParams.delete(name);
      if (state[name]) address.searchParams.append(name, state[name]);
    }
    history.replaceState(null, "", address);
    lemans.remember("filters", { ...state, page: "" });
  }

  function change(changes) {
    state = { ...state, page: "", ...changes };
    draw();
    saveState();
  }

  function make(tag, properties, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  }

  const valuesOf = (name) => ({ model: table.models, grade: table.grades })[name] ?? columns.get(name).cells;
  const sortColumn = () => columns.get(state.sort) ?? columns.get("time");

  function load(page) {
    const text = page.getElementById("table").textContent;
    if (text === source) return;
    source = text;
    table = JSON.parse(text);
    columns = new Map(table.columns.map((column) => [column.key, column]));
    if (table.flags) flags = new Map(Object.entries(table.flags));
    byId("trials").hidden = !table.keys.length;
    draw();
  }

  // The server has to read every trajectory for these, so the list asks only once the filter is on.
  async function fetchFlags() {
    if (table.flags || flagsAskedFor === source) return;
    flagsAskedFor = source;
    try {
      flags = new Map(Object.entries(await (await fetch("api/flags")).json()));
      flagsFailed = false;
    } catch {
      flagsFailed = true;
    }
    draw();
  }

  const findingsOf = (row) => flags?.get(table.keys[row])?.[0] ?? 0;

  function auditNote() {
    if (flagsFailed) return "The audit failed. Reload the page to try again.";
    if (!flags) return "Auditing every trial…";
    const gaps = [...flags.values()].filter(([, gap]) => gap).length;
    return gaps ? `Not fully audited: ${gaps}.` : "";
  }

  function matching() {
    const words = state.q.toLowerCase().split(/\s+/);
    const [tasks, trials] = [valuesOf("task"), valuesOf("trial")];
    const exact = FILTERS.filter((name) => state[name]).map((name) => [valuesOf(name), state[name]]);
    return [...table.keys.keys()].filter(
      (row) =>
        exact.every(([values, wanted]) => values[row] === wanted) &&
        (!state.starred || lemans.isStarred(table.keys[row])) &&
        (!state.flagged || findingsOf(row)) &&
        words.every((word) => `${tasks[row]} ${trials[row]}`.toLowerCase().includes(word)),
    );
  }

  // As in a report: figures go from high to low, names from A to Z, and missing values last either way.
  function sorted(rows) {
    const { ranks, cells } = sortColumn();
    const missing = (row) => (ranks ? ranks[row] === null : cells[row] === "-");
    const order = ranks ? (a, b) => ranks[b] - ranks[a] : (a, b) => collator.compare(cells[a], cells[b]);
    return rows.sort((a, b) => missing(a) - missing(b) || (state.reverse ? order(b, a) : order(a, b)));
  }

  // An open menu would close if its options were replaced for nothing.
  function offer(select, values) {
    if (values.length === select.length && values.every((value, at) => select.options[at].value === value)) return;
    select.replaceChildren(...values.map((value) => new Option(value === "-" ? "(none)" : value || "All", value)));
  }

  function drawFields() {
    for (const name of FILTERS) {
      const values = new Set(valuesOf(name));
      if (state[name]) values.add(state[name]);
      offer(byId(name), ["", ...[...values].sort(collator.compare)]);
    }
    byId("variant").parentNode.hidden = !columns.get("variant").shown && ["", "-"].includes(state.variant);
    offer(byId("sort"), [...columns.keys()]);
    for (const name of FIELDS) {
      const field = byId(name);
      const value = name === "sort" ? sortColumn().key : state[name];
      if (field.type === "checkbox") field.checked = Boolean(value);
      else if (field.value !== value) field.value = value;
    }
  }

  function heading(column) {
    const current = column === sortColumn();
    const onclick = () => change({ sort: column.key, reverse: current && !state.reverse ? "1" : "" });
    const cell = make("th", { scope: "col", className: column.ranks ? "number" : "" });
    cell.append(make("button", { id: `sort-${column.key}`, onclick }, column.key));
    if (current) cell.setAttribute("aria-sort", Boolean(column.ranks) === Boolean(state.reverse) ? "ascending" : "descending");
    return cell;
  }

  function cell(column, row) {
    const text = column.cells[row];
    const grade = table.grades[row];
    switch (column.key) {
      case "task": {
        const href = `trials/${encodeURIComponent(table.keys[row])}.html`;
        const name = make("td", { className: "name" }, make("a", { href, title: valuesOf("trial")[row] }, text));
        const count = findingsOf(row);
        if (count) name.append(" ", make("span", { className: "badge warn" }, `${count} ${count === 1 ? "finding" : "findings"}`));
        return name;
      }
      case "model":
        return make("td", { title: table.models[row] }, text);
      case "score":
        return make("td", { className: "number" }, make("span", { className: `badge ${TONES[grade]}`, title: grade }, text === "-" ? grade : text));
      case "time":
        return make("td", { className: "number muted" }, column.ranks[row] === null ? text : clock.format(1000 * column.ranks[row]));
      case "trial":
        return make("td", { className: "muted", title: text }, text.replace(`${valuesOf("task")[row]}__`, ""));
      default:
        return make("td", { className: column.ranks ? "number" : "" }, text);
    }
  }

  function line(row, shown) {
    const star = make("button", { className: "star", ariaLabel: `Star ${valuesOf("trial")[row]}` });
    star.dataset.star = table.keys[row];
    return make("tr", {}, make("td", {}, star), ...shown.map((column) => cell(column, row)));
  }

  function drawPager(button, page, pages) {
    const possible = page >= 1 && page <= pages;
    // A disabled button would drop the keyboard's focus.
    button.setAttribute("aria-disabled", !possible);
    button.onclick = () => possible && change({ page: page > 1 ? String(page) : "" });
  }

  function draw() {
    if (state.flagged) fetchFlags();
    const rows = sorted(matching());
    const pages = Math.max(Math.ceil(rows.length / PAGE_SIZE), 1);
    const page = Math.min(Math.max(parseInt(state.page, 10) || 1, 1), pages);
    const first = (page - 1) * PAGE_SIZE;
    const visible = rows.slice(first, first + PAGE_SIZE);
    const shown = table.columns.filter((column) => column.shown);
    drawFields();
    lemans.redraw(byId("rows").parentNode, () => {
      byId("header").replaceChildren(make("th", { scope: "col", ariaLabel: "Star" }), ...shown.map(heading));
      byId("rows").replaceChildren(...visible.map((row) => line(row, shown)));
    });
    lemans.paintStars(byId("rows"));
    const range = pages > 1 ? `, showing ${first + 1} to ${first + visible.length}` : "";
    const count = `${rows.length} of ${table.keys.length} ${table.keys.length === 1 ? "trial" : "trials"}${range}`;
    const notes = [rows.length ? count : "No trial matches these filters.", state.flagged ? auditNote() : ""];
    byId("count").textContent = (state.flagged && !flags ? notes.slice(1) : notes).filter(Boolean).join(" · ");
    byId("pager").hidden = pages === 1;
    drawPager(byId("previous"), page - 1, pages);
    drawPager(byId("next"), page + 1, pages);
  }

  for (const name of FIELDS) {
    byId(name).addEventListener("input", ({ target }) =>
      change({ [name]: target.type !== "checkbox" ? target.value : target.checked ? "1" : "" }),
    );
  }
  byId("clear").addEventListener("click", () => change(Object.fromEntries(STATE.map((name) => [name, ""]))));
  document.addEventListener("lemans:stars", () => state.starred && draw());
  lemans.watch((page) => {
    load(page);
    lemans.adopt(page, "notes");
  });
  load(document);
  saveState();
}
