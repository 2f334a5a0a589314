const SEPARATORS = { labels: /[,;]/, choices: /;/, rationales: /;/, where: /;/ };
const latest = new Map(); // for each tab, the request whose answer is to be shown

function say(results, text, role) {
  const note = Object.assign(document.createElement("p"), { className: "note", textContent: text, role });
  results.replaceChildren(note);
}

function contentOf(file) {
  if (file.size > LARGEST_PHOTO) throw new Error(`A photo may have ${LARGEST_PHOTO >> 20} MB.`);
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result) });
    reader.onerror = () => reject(new Error("The photo could not be opened."));
    reader.readAsDataURL(file);
  });
}

async function requestOf(tab, form, values, likeKey) {
  const request = { ...form.fixed };
  form.names.forEach((name, place) => {
    const value = values[place];
    if (typeof value === "number") request[name] = value;
    else if (value?.trim()) request[name] = name in SEPARATORS ? value.split(SEPARATORS[name]).filter((item) => item.trim()) : value;
  });
  if (likeKey) return { ...request, text: undefined, like_key: likeKey };
  for (const input of tab.querySelectorAll("input[type=file]")) {
    const [file] = input.files;
    if (!file && input.required) throw new Error("Choose a photo first.");
    if (file) request[input.name] = input.name === "images" ? [...(request.images ?? []), await contentOf(file)] : await contentOf(file);
  }
  if (form.needed.some((name) => !request[name])) throw new Error("Fill in the text first.");
  if (form.route === "search" && !request.text && !request.like) throw new Error("Type some words, or choose a photo.");
  return request.like && (tab.prefersPhoto || !request.text) ? { ...request, text: undefined } : { ...request, like: undefined };
}

async function submit(id, values, likeKey) {
  const tab = document.getElementById(id), results = tab.querySelector(".results"), form = JSON.parse(results.dataset.form);
  const turn = { values };
  latest.set(id, turn);
  say(results, "Working…", "status");
  results.ariaBusy = true;
  try {
    const body = JSON.stringify(await requestOf(tab, form, values, likeKey));
    const response = await fetch(`api/page/${form.route}`, { method: "POST", body }).catch(() => {
      throw new Error("The server did not answer. Is it still running?");
    });
    const answer = await response.json().catch(() => ({ error: "The server failed. Its log has the cause." }));
    if (answer.error) throw new Error(answer.error);
    if (latest.get(id) === turn) results.innerHTML = answer.html;
  } catch (error) {
    if (latest.get(id) === turn) say(results, error.message, "alert");
  }
  results.ariaBusy = false;
  results.scrollIntoView({ block: "nearest" });
}

addEventListener("click", ({ target }) => {
  const tab = target.dataset?.like && target.closest("[id^=tab-]");
  if (tab) submit(tab.id, latest.get(tab.id).values, target.dataset.like);
});

// Of words and a photo, a search takes the one that was given last.
addEventListener("input", ({ target }) => {
  const tab = target.closest?.("[id^=tab-]");
  if (tab && (target.type === "file" || target === tab.querySelector("input[type=text], textarea"))) tab.prefersPhoto = target.type === "file";
  if (target.type !== "file") return;
  const preview = target.nextElementSibling, [file] = target.files;
  URL.revokeObjectURL(preview.src);
  preview.hidden = true;
  if (file) Object.assign(preview, { src: URL.createObjectURL(file), onload: () => { preview.hidden = false; } });
});
