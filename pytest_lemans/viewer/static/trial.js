// A trial's page: the tabs of its steps, and following it while it runs.
"use strict";

{
  const trial = document.getElementById("trial");
  const tabs = () => [...trial.querySelectorAll("#steps [role=tab]")];

  // Without a wish, the last step shows: it gave the grade.
  const showStep = () => {
    const linked = document.getElementById(location.hash.slice(1))?.closest("[role=tabpanel]");
    const wanted = linked?.id.replace("step-", "") ?? new URLSearchParams(location.search).get("step");
    const chosen = tabs().find((tab) => tab.dataset.step === wanted) ?? tabs().at(-1);
    for (const tab of tabs()) {
      tab.setAttribute("aria-selected", tab === chosen);
      tab.tabIndex = tab === chosen ? 0 : -1;
      document.getElementById(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
    }
  };
  const choose = (tab) => {
    const address = new URL(location);
    address.searchParams.set("step", tab.dataset.step);
    address.hash = "";
    history.replaceState(null, "", address);
    showStep();
    tab.focus();
  };
  trial.addEventListener("click", ({ target }) => tabs().includes(target) && choose(target));
  trial.addEventListener("keydown", (event) => {
    const all = tabs();
    const at = all.indexOf(event.target);
    const next = { ArrowLeft: at - 1, ArrowRight: (at + 1) % all.length, Home: 0, End: -1 }[event.key];
    if (at < 0 || next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(all.at(next));
  });

  // Only parts that changed are replaced, so that the reader keeps their place in the others.
  const served = new WeakMap();
  const holdsParts = (part) => part.id.startsWith("step-");
  const note = (part) => (holdsParts(part) ? [...part.children].forEach(note) : served.set(part, part.outerHTML));
  const merge = (shown, fresh) => {
    const parts = [...fresh.children];
    for (const old of [...shown.children]) if (!parts.some((part) => part.id === old.id)) old.remove();
    parts.forEach((part, index) => {
      const old = document.getElementById(part.id);
      if (old && holdsParts(part) && old.role === part.role) return merge(old, part);
      if (old && served.get(old) === part.outerHTML) return;
      note(part);
      if (!old) return shown.insertBefore(part, shown.children[index] ?? null);
      const folds = (within) => [within, ...within.querySelectorAll("details")];
      const before = folds(old);
      folds(part).forEach((fold, at) => (fold.open = before[at]?.open ?? fold.open));
      const inputs = [...old.querySelectorAll("input")];
      const focused = document.activeElement;
      old.replaceWith(part);
      // The chat's own search box and filters move over, with what the reader put in them.
      part.querySelectorAll("input").forEach((input, at) => input.replaceWith(inputs[at] ?? input));
      if (inputs.includes(focused)) focused.focus({ preventScroll: true });
      inputs[0]?.dispatchEvent(new Event("input", { bubbles: true }));
    });
  };
  if ("pending" in trial.dataset) {
    [...trial.children].forEach(note);
    lemans.watch((page) => {
      merge(trial, page.getElementById("trial"));
      showStep();
      lemans.paintStars();
    });
  }
  addEventListener("hashchange", showStep);
  showStep();
}
