// Search and filters for each chat on the page. Listeners are on the document, so a chat may be replaced.
"use strict";

{
  const MAX_MARKS = 1000;
  const marks = new Map();

  function* matchesIn(part, pattern) {
    const walker = document.createTreeWalker(part, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode;
      for (const { index, 0: text } of node.data.matchAll(pattern)) {
        yield new StaticRange({ startContainer: node, startOffset: index, endContainer: node, endOffset: index + text.length });
      }
    }
  }

  const filter = (chat) => {
    const search = chat.querySelector(".chat-search");
    if (!search) return;
    const query = search.value.trim();
    const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
    const starredOnly = chat.querySelector(".chat-starred").checked;
    const turns = chat.querySelectorAll(".chat-turn");
    const ranges = [];
    let shown = 0;
    for (const fold of chat.querySelectorAll("details[data-found]")) {
      fold.open = fold.matches(".chat-reasoning") && chat.querySelector(".chat-unfold").checked;
      delete fold.dataset.found;
    }
    for (const turn of turns) {
      const found = query ? [...turn.querySelectorAll(".chat-text")].filter((part) => part.textContent.search(pattern) >= 0) : [];
      const unstarred = starredOnly && !lemans.isStarred(turn.querySelector("[data-star]").dataset.star);
      turn.hidden = unstarred || (query !== "" && !found.length);
      if (turn.hidden) continue;
      shown += 1;
      for (const part of found) {
        const fold = part.parentElement;
        if (fold.matches("details:not([open])")) fold.open = fold.dataset.found = true;
        for (const range of matchesIn(part, pattern)) {
          if (ranges.length >= MAX_MARKS) break;
          ranges.push(range);
        }
      }
    }
    chat.querySelector(".chat-count").textContent = query || starredOnly ? `${shown} of ${turns.length} messages` : "";
    marks.set(chat.id, ranges);
    CSS.highlights?.set("chat-match", new Highlight(...[...marks.values()].flat()));
  };

  // Shows a turn among its neighbours, whatever was filtered out.
  const reveal = (turn) => {
    const chat = turn.closest(".chat");
    chat.querySelector(".chat-search").value = "";
    chat.querySelector(".chat-starred").checked = false;
    filter(chat);
    turn.scrollIntoView();
  };
  const revealLinked = () => {
    const turn = document.getElementById(location.hash.slice(1));
    if (turn?.matches(".chat-turn")) reveal(turn);
  };

  document.addEventListener("input", ({ target }) => {
    const chat = target.closest(".chat");
    if (!chat) return;
    if (target.matches(".chat-unfold")) {
      for (const fold of chat.querySelectorAll(".chat-reasoning")) fold.open = target.checked;
    }
    filter(chat);
  });
  document.addEventListener("click", (event) => {
    if (event.target.matches(".chat-turn > header a")) reveal(event.target.closest(".chat-turn"));
    const chart = event.target.closest(".chat-charts svg");
    if (!chart) return;
    const { left, width } = chart.getBoundingClientRect();
    const replies = chart.closest(".chat").querySelectorAll(":scope > .chat-agent");
    replies[Math.floor(((event.clientX - left) / width) * replies.length)]?.querySelector("header a").click();
  });
  document.addEventListener("lemans:stars", () => document.querySelectorAll(".chat").forEach(filter));
  // The page may first have to show the tab that holds the turn.
  addEventListener("hashchange", () => setTimeout(revealLinked));
  addEventListener("load", revealLinked);
}
