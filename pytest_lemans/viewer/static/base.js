// What every page shares: the theme, stars, and noticing that the runs directory has changed.
"use strict";

const lemans = {
  // A browser may refuse storage to a page that was opened from a file.
  recall(key) {
    try { return JSON.parse(localStorage.getItem(`lemans:${key}`)); } catch { return null; }
  },
  remember(key, value) {
    try { localStorage.setItem(`lemans:${key}`, JSON.stringify(value)); } catch { /* then it lasts for this page */ }
  },
  isStarred: (key) => lemans.stars.has(key),

  // Call it after adding buttons of the form <button class="star" data-star="KEY">.
  paintStars(within = document) {
    for (const button of within.querySelectorAll("[data-star]")) {
      button.setAttribute("aria-pressed", lemans.stars.has(button.dataset.star));
    }
  },

  // Calls `update` with the page as the server now has it, whenever a trial has changed.
  watch(update) {
    const url = document.body.dataset.versionUrl;
    let seen = null;
    const poll = async () => {
      try {
        const version = document.hidden ? seen : await (await fetch(url)).text();
        if (version !== seen) {
          const page = await fetch(location.pathname);
          if (page.ok) update(new DOMParser().parseFromString(await page.text(), "text/html"));
          seen = version;
        }
      } catch { /* the server has stopped, and may come back */ }
      setTimeout(poll, 2000);
    };
    if (url) setTimeout(poll, 2000);
  },
};
lemans.stars = new Set(lemans.recall("stars") || []);

{
  const root = document.documentElement;
  const wanted = new URLSearchParams(location.search).get("theme") || lemans.recall("theme");
  root.dataset.theme = ["light", "dark"].includes(wanted) ? wanted : "system";
  lemans.remember("theme", root.dataset.theme);

  addEventListener("DOMContentLoaded", () => {
    const picker = document.getElementById("theme");
    picker.value = root.dataset.theme;
    picker.addEventListener("change", () => lemans.remember("theme", (root.dataset.theme = picker.value)));
    lemans.paintStars();
  });

  document.addEventListener("click", (event) => {
    const key = event.target.closest("[data-star]")?.dataset.star;
    if (key === undefined) return;
    // Another tab may have starred something meanwhile.
    lemans.stars = new Set(lemans.recall("stars") || lemans.stars);
    lemans.stars.delete(key) || lemans.stars.add(key);
    lemans.remember("stars", [...lemans.stars]);
    lemans.paintStars();
    document.dispatchEvent(new Event("lemans:stars"));
  });
}
