const main = document.querySelector("main");
const stamp = document.querySelector("#stamp");
const state = document.querySelector("#state");
const stale = document.querySelector("#stale");
const tip = document.querySelector("#tip");
const LONGEST_WHOLE = 26; // A longer part of a path may not fit on a phone.

// Cells with no value always go last.
function sortBy(heading, order) {
  const body = heading.closest("table").tBodies[0];
  const sign = order === "ascending" ? 1 : -1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = order;

  const key = (row) => {
    const cell = row.cells[heading.cellIndex];
    return cell.dataset.value ?? cell.textContent.trim();
  };
  const compare = (a, b) => (isNaN(a - b) ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
  const rows = [...body.rows].sort(
    (a, b) => (key(a) === "") - (key(b) === "") || sign * compare(key(a), key(b)),
  );
  body.append(...rows);
}

// A browser would break a path at a hyphen or in mid-word. Each part of it is kept whole instead.
function keepPathsWhole() {
  const walker = document.createTreeWalker(main, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const text of texts) {
    if (!/\S\/|checkpoint-/.test(text.data) || text.parentElement.closest("svg, pre, code")) continue;
    const parts = text.data.split(/(\s+)|(?<=\/)/).filter(Boolean).flatMap((part) => {
      if (!/[-/]/.test(part)) return part;
      const className = part.length <= LONGEST_WHOLE ? "part" : "";
      const whole = Object.assign(document.createElement("span"), { className, textContent: part });
      return [whole, document.createElement("wbr")];
    });
    text.replaceWith(...parts);
  }
}

// A phone cannot hover, so a tap names the nearest dot, or the cell or line under it.
function nameAt({ target, clientX, clientY }) {
  const distance = (dot) => {
    const { x, y, width, height } = dot.getBoundingClientRect();
    return Math.hypot(x + width / 2 - clientX, y + height / 2 - clientY);
  };
  const dots = [...(target.closest("svg")?.querySelectorAll("circle") ?? [])];
  const nearest = dots.sort((a, b) => distance(a) - distance(b))[0] ?? target;
  return nearest.getAttribute("title") ?? nearest.querySelector(":scope > title")?.textContent;
}

main.addEventListener("click", (event) => {
  const { target } = event;
  tip.textContent = nameAt(event) ?? "";
  tip.hidden = !tip.textContent;
  if (target.matches("th button")) {
    const heading = target.closest("th");
    sortBy(heading, heading.ariaSort === "ascending" ? "descending" : "ascending");
  } else if (target.matches(".command button")) {
    // navigator.clipboard is missing over plain HTTP, which is how a daemon is mostly reached.
    getSelection().selectAllChildren(target.previousElementSibling);
    if (document.execCommand("copy")) {
      getSelection().removeAllRanges();
      target.textContent = "Copied";
    }
  }
});

// A refresh keeps what the reader has opened, scrolled and sorted.
function show(fresh) {
  const keyed = () => [...main.querySelectorAll("[data-key]")];
  const states = new Map(keyed().map((each) => [each.dataset.key, {
    open: each.open, left: each.scrollLeft, top: each.scrollTop,
    sorted: each.querySelector(":scope > table th[aria-sort]"),
  }]));
  main.replaceChildren(...fresh.childNodes);
  keepPathsWhole();
  for (const each of keyed().filter((each) => states.has(each.dataset.key))) {
    const { open, left, top, sorted } = states.get(each.dataset.key);
    const heading = [...each.querySelectorAll("th")].find((th) => th.textContent === sorted?.textContent);
    if (heading) sortBy(heading, sorted.ariaSort);
    each.open = open;
    each.scrollTo(left, top);
  }
}

let shown = main.innerHTML;
let timer;
keepPathsWhole();

// A refresh would drop the selection, so it waits, and the header says so.
const isPaused = () => !getSelection().isCollapsed;

function showState() {
  const words = !stale.hidden ? "not live" : isPaused() ? "paused while text is selected" : "live";
  state.textContent = `● ${words}`;
  state.className = words === "live" ? "ok" : "warning";
}

async function refresh() {
  const started = performance.now();
  if (!document.hidden && !isPaused()) {
    const page = await fetch(location.href, { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(60_000) })
      .then((reply) => (reply.ok ? reply.text() : ""))
      .catch(() => "")
      .then((text) => new DOMParser().parseFromString(text, "text/html"));
    const fresh = page.querySelector("main");
    stale.hidden = Boolean(fresh);
    showState();
    if (fresh) {
      document.title = page.title;
      stamp.textContent = page.querySelector("#stamp").textContent;
      if (fresh.innerHTML !== shown) {
        shown = fresh.innerHTML;
        show(fresh);
      }
    }
  }
  // A page that is slow to make is asked for less often, since the daemon shares its store.
  clearTimeout(timer);
  timer = setTimeout(refresh, Math.min(Math.max(10_000, 20 * (performance.now() - started)), 120_000));
}

if (state) {
  timer = setTimeout(refresh, 10_000);
  document.addEventListener("visibilitychange", refresh);
  document.addEventListener("selectionchange", showState);
}

addEventListener("beforeprint", () => {
  for (const folded of main.querySelectorAll("details")) folded.open = true;
});
