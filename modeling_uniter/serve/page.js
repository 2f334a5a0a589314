// The page shows what its address says. Uploaded files have no address, so they lie in the history's state.
const STEP = 24;
const { largestPhoto, mostHits } = document.documentElement.dataset;
const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const tabs = $$("[role=tab]"), dialog = $("dialog"), [filterName, filterSign, filterValue] = $("#filter").elements;
const address = () => new URLSearchParams(location.search);
const files = () => history.state?.files ?? {};
const panel = () => document.getElementById((tabs.find((tab) => tab.dataset.tab === address().get("tab")) ?? tabs[0]).dataset.tab);
const fields = () => $$("[data-field]", panel());
const keyOf = (element) => element.closest("[data-key]").dataset.key;
const cardOf = (key) => $$("#hits > li:has(template)").find((card) => card.dataset.key === key);

/** The address with what is typed, and with these changes. A photo is a hit's key, a file, or null. */
function changed(changes) {
  const query = address(), kept = { ...files() };
  const typed = Object.fromEntries(fields().map((field) => [field.name, field.value.trim()]));
  for (const [name, value] of Object.entries({ ...typed, ...changes })) {
    query.delete(name);
    delete kept[name];
    if (value instanceof File) kept[name] = value;
    else for (const item of [value].flat().filter(Boolean)) query.append(name, item);
  }
  query.sort();
  return { url: query.size ? `?${query}` : location.pathname, files: kept };
}

function go(changes, { replace = false, isAsked = false, isOpened = replace && history.state?.isOpened } = {}) {
  const next = changed(changes);
  const isSame = next.url === (location.search || location.pathname) && !Object.values(changes).some((one) => one instanceof File);
  history.replaceState({ ...history.state, scroll: scrollY }, "");
  history[replace || isSame ? "replaceState" : "pushState"]({ files: next.files, isOpened, scroll: scrollY }, "", next.url);
  return show(isAsked);
}

function search(changes) {
  go({ tab: null, shown: null, open: null, ...changes });
  toggleFilter(false);
  scrollTo(0, 0);
}

function note(text, role) {
  return Object.assign(document.createElement("p"), { className: "note", textContent: text, role });
}

function contentOf(file) {
  if (file.size > largestPhoto) throw new Error(`A photo may have ${largestPhoto >> 20} MB.`);
  if (!file.size) throw new Error("This file is empty.");
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.replace(/^[^,]*/, "data:;base64")) });
    reader.onerror = () => reject(new Error("The photo could not be opened. Choose it again."));
    reader.readAsDataURL(file);
  });
}

async function download({ image_key, index }) {
  const response = await fetch(`api/photo?${new URLSearchParams({ key: image_key, ...(index && { index }) })}`);
  if (!response.ok) throw new Error("The photo could not be opened. Choose it again.");
  return response.blob();
}

async function ask(route, request, signal) {
  const body = { ...request };
  for (const name of ["image", "like"]) body[name] &&= await contentOf(body[name]);
  body.images &&= await Promise.all(body.images.map(async (photo) => contentOf(photo.image ?? (await download(photo)))));
  const response = await fetch(`api/page/${route}`, { method: "POST", body: JSON.stringify(body), signal }).catch(() => {
    throw new Error("The server did not answer. Is it still running?");
  });
  const parts = await response.json().catch(() => ({ error: "The server failed. Its log has the cause." }));
  if (parts.error) throw new Error(parts.error);
  return parts;
}

const identity = (value) => JSON.stringify(value, (_, one) => (one instanceof File ? [one.name, one.size, one.lastModified] : one));

/** Gives a function that fills a part of the page, unless that shows the same already. Only the latest answer is drawn. */
function view(status) {
  let shown, controller;
  return async (request, load, draw) => {
    if (identity(request) === shown) return;
    controller?.abort();
    const { signal } = (controller = new AbortController());
    shown = identity(request);
    try {
      const parts = await load(signal);
      if (!signal.aborted) draw(parts);
    } catch (error) {
      if (signal.aborted) return;
      shown = null;
      status.replaceChildren(note(error.message, "alert"));
    }
  };
}

const [fillHits, fillAnswer, fillPreview] = ["#verdict", "#answer", "#preview"].map((status) => view($(status)));
let listed, listScroll = 0; // the search whose hits are on the page, and how far down the visitor was in them

/** What is there stays as it is, so that nothing moves under the visitor's eyes. */
function addNew(parent, html, nameOf) {
  const known = new Set([...parent.children].map(nameOf));
  const parsed = Object.assign(document.createElement("template"), { innerHTML: html }).content;
  parent.append(...[...parsed.children].filter((one) => !known.has(nameOf(one))));
}

function showHits(query) {
  const [text, like_key, index] = ["search", "like", "index"].map((name) => (query.get(name)?.trim() ? query.get(name) : null));
  const request = { text, like_key, index, like: like_key ? null : files().like, where: query.getAll("where").filter((one) => one.trim()) };
  const top_k = Math.min(Math.max(parseInt(query.get("shown")) || 0, STEP) + 1, mostHits);
  const load = (signal) => {
    if (identity(request) !== listed) {
      $("#verdict").replaceChildren(note("Searching…", "status"));
      for (const part of $$("#hits, #chips")) part.replaceChildren();
      $("#more").hidden = true;
    }
    listed = identity(request);
    return ask("search", { ...request, top_k }, signal).catch((error) => {
      if (!signal.aborted) $("#chips").innerHTML = '<button id="again">Start again</button>';
      throw error;
    });
  };
  return fillHits([request, top_k], load, (parts) => {
    $("#verdict").innerHTML = parts.verdict;
    $("#chips").innerHTML = parts.chips;
    addNew($("#hits"), parts.hits, keyOf);
    addNew(filterName, parts.filters, (option) => option.value);
    for (const link of $$("[data-open]")) link.href = changed({ search: text, open: keyOf(link) }).url;
    $("#more").hidden = !parts.more;
    $("#more").disabled = top_k >= mostHits;
    $("#more").textContent = top_k >= mostHits ? "To see others, add words or a filter" : "Show more";
  });
}

/** A chosen photo, as fields of a request. */
function photoOf(query, name) {
  return query.get(name) ? { image_key: query.get(name), index: query.get("index") || null } : files()[name] && { image: files()[name] };
}

function requestOf(query, photos) {
  if (!photos.every(Boolean)) throw new Error(photos.length > 1 ? "Choose two photos first." : "Choose a photo first.");
  const request = { model: panel().dataset.model, ...(photos.length > 1 ? { images: photos } : photos[0]) };
  for (const { name, dataset } of fields()) {
    const text = query.get(name)?.trim();
    if (text) request[dataset.field] = dataset.between ? text.split(RegExp(`[${dataset.between}]`)).filter((one) => one.trim()) : text;
    else if ("needed" in dataset) throw new Error("Fill in the text first.");
  }
  return request;
}

function showAnswer(query, isAsked) {
  const isPaired = "paired" in panel().dataset;
  const photos = (isPaired ? ["photo", "second"] : ["photo"]).map((name) => photoOf(query, name));
  $("[data-photo=second]").parentElement.hidden = !isPaired;
  const previews = (signal) => {
    $("#preview").replaceChildren(note(photos.some(Boolean) ? "Opening the photo…" : "No photo is chosen yet."));
    return Promise.all(photos.filter(Boolean).map((photo) => ask("preview", photo, signal)));
  };
  fillPreview(photos, previews, (parts) => parts.length && ($("#preview").innerHTML = parts.map((one) => one.picture).join("")));
  const load = (signal) => {
    for (const part of $$("#answer, #marked")) part.replaceChildren();
    let request;
    try {
      request = requestOf(query, photos);
    } catch (lack) {
      if (isAsked) throw lack;
      return {};
    }
    $("#answer").append(note("Working…", "status"));
    return ask(panel().dataset.route, request, signal);
  };
  return fillAnswer([panel().id, photos, fields().map((field) => field.value), isAsked], load, (parts) => {
    $("#answer").innerHTML = parts.answer ?? "";
    $("#marked").innerHTML = parts.picture ?? "";
  });
}

function showOpened() {
  const card = panel().id === "search" && cardOf(address().get("open"));
  if (!card) return dialog.close();
  dialog.dataset.key = card.dataset.key;
  $("#opened").replaceChildren($("template", card).content.cloneNode(true));
  if (!dialog.open) dialog.showModal();
}

async function show(isAsked = false) {
  const query = address(), { id } = panel();
  for (const tab of tabs) {
    tab.ariaSelected = tab.dataset.tab === id;
    document.getElementById(tab.dataset.tab).hidden = tab.dataset.tab !== id;
  }
  for (const field of fields()) field.value = query.get(field.name) ?? "";
  document.title = [fields()[0]?.value, "UNITER"].filter(Boolean).join(" · ");
  document.body.classList.remove("stale");
  $("#bench").hidden = id === "search";
  $("#like-chosen").hidden = !photoOf(query, "photo") || !!photoOf(query, "like");
  $("[name=index]").value = query.get("index") ?? $("[name=index] option")?.value;
  showOpened();
  await (id === "search" ? showHits(query) : showAnswer(query, isAsked));
  if (!dialog.open) showOpened();
}

function useTab(tab, changes) {
  if (panel().id === "search") listScroll = scrollY;
  go({ tab: tab === tabs[0].dataset.tab ? null : tab, open: null, ...changes });
  scrollTo(0, tab === "search" ? listScroll : 0);
}

const showMore = () => go({ shown: $$("#hits template").length + STEP }, { replace: true });

function close() {
  dialog.close();
  history.state?.isOpened ? history.back() : go({ open: null }, { replace: true });
}

async function step(by) {
  const next = () => $$("#hits > li:has(template)").find((_, place, cards) => cards[place - by] === cardOf(dialog.dataset.key));
  if (!next() && by > 0 && !$("#more").hidden) await showMore();
  if (next() && dialog.open) go({ open: next().dataset.key }, { replace: true });
}

function nameFilter() {
  const isDate = filterName.value === "taken";
  for (const sign of filterSign.options) sign.textContent = sign.dataset[isDate ? "dated" : "words"];
  filterValue.placeholder = filterName.selectedOptions[0]?.dataset.example ?? "";
}

function toggleFilter(isShown = $("#filter").hidden) {
  $("#filter").hidden = !isShown;
  $("#add-filter").ariaExpanded = isShown;
  nameFilter();
}

const CLICKS = {
  "[data-tab]": ({ dataset }) => useTab(dataset.tab),
  "[data-use]": (button) => {
    useTab(button.dataset.use, { photo: keyOf(button) });
    fields()[0]?.focus();
  },
  "[data-open]": (link) => go({ open: keyOf(link) }, { isOpened: true }),
  "[data-like]": (button) => search({ search: null, like: keyOf(button), photo: keyOf(button) }),
  "#like-chosen": () => search({ like: address().get("photo") ?? files().photo }),
  "[data-remove]": ({ dataset, value }) => search({ [dataset.remove]: value && address().getAll("where").filter((one) => one !== value) }),
  "#again": () => search({ like: null, where: null, index: null }),
  "[data-step]": ({ dataset }) => step(+dataset.step),
  "#add-filter": () => toggleFilter(),
  "#more": showMore,
  "#close": close,
};

addEventListener("click", (event) => {
  if (event.target === dialog) close();
  const selector = Object.keys(CLICKS).find((one) => event.target.closest(one));
  if (!selector || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  CLICKS[selector](event.target.closest(selector));
});

addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target.id !== "filter") return panel().id === "search" ? search({}) : go({}, { isAsked: true });
  search({ where: [...new Set([...address().getAll("where"), filterName.value + filterSign.value + filterValue.value.trim()])] });
  filterValue.value = "";
});

addEventListener("change", ({ target }) => {
  if (target === filterName) nameFilter();
  if (target.name === "index") {
    filterName.replaceChildren();
    search({ index: target.value, like: files().like, photo: files().photo, where: null });
  }
  const [file] = target.files ?? [], name = target.dataset.photo;
  if (!file) return;
  name === "like" ? search({ like: file, photo: file }) : go({ [name]: file });
  target.value = ""; // so that the same file can be chosen again
});

// An answer is hidden for as long as the text is not the one that it is for.
addEventListener("input", () => {
  document.body.classList.toggle("stale", fields().some((field) => field.value.trim() !== (address().get(field.name) ?? "").trim()));
});
dialog.addEventListener("cancel", close);
dialog.addEventListener("keydown", ({ key, altKey }) => !altKey && /^Arrow(Left|Right)$/.test(key) && step(key === "ArrowLeft" ? -1 : 1));
addEventListener("error", ({ target }) => target.closest?.("figure")?.classList.add("missing"), true);
addEventListener("message", ({ source, data }) => source === $("iframe")?.contentWindow && ($("iframe").height = +data));
addEventListener("scrollend", () => history.replaceState({ ...history.state, scroll: scrollY }, ""));

async function restore() {
  const { scroll = 0 } = history.state ?? {};
  await show();
  scrollTo(0, scroll);
}

history.scrollRestoration = "manual";
addEventListener("popstate", restore);
if (tabs.length) restore();
