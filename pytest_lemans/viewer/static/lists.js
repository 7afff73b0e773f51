// Redrawing part of a page without disturbing its reader.
"use strict";

// Runs `change`, which replaces the children of `part`, and puts back focus, folds and scrolling.
lemans.redraw = (part, change) => {
  const identity = (node) => node.id || node.dataset.star || node.getAttribute("href");
  const focused = part.contains(document.activeElement) ? identity(document.activeElement) : null;
  const kept = [...part.querySelectorAll("details[id], .scroll[id]")].map((node) => [node.id, node.open, node.scrollLeft, node.scrollTop]);
  change();
  for (const [id, open, scrollLeft, scrollTop] of kept) Object.assign(document.getElementById(id) ?? {}, { open, scrollLeft, scrollTop });
  if (!focused) return;
  const candidates = [...part.querySelectorAll("a, button, summary, [tabindex]")];
  candidates.find((node) => identity(node) === focused)?.focus({ preventScroll: true });
};

lemans.adopt = (page, id) => {
  const part = document.getElementById(id);
  const fresh = page.getElementById(id);
  if (!part.isEqualNode(fresh)) lemans.redraw(part, () => part.replaceChildren(...fresh.childNodes));
};
