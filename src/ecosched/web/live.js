"use strict";
// Asks for the queue again and again, and sends the user's orders. The server writes the HTML.

const EVERY_MS = 2000;
const PATIENCE_MS = 10000;
const SAID_MS = 8000;
const TYPING_MS = 150;

const token = new URLSearchParams(location.search).get("token");
const byId = (id) => document.getElementById(id);
const showTimeline = mount(document.querySelector("#timeline .screen"));
const query = {};
let asOf, sites, asking, nextLook, saidUntil;

// Rejects with a message for the user. Where nothing answered, that is `silence`.
async function call(path, silence, options) {
  let response, body;
  try {
    response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" } });
    body = await response.text();
  } catch {
    throw new Error(silence);
  }
  if (!response.ok) throw new Error(body.trim());
  return JSON.parse(body);
}

// Changes only what differs, so that focus, a selection and a half-made click survive.
function patch(node, wanted) {
  const all = [...wanted.childNodes];
  all.forEach((fresh, at) => {
    const kept = fresh.id && [...node.children].find((child) => child.id === fresh.id);
    if (kept && kept !== node.childNodes[at]) node.insertBefore(kept, node.childNodes[at]);
    const old = node.childNodes[at];
    if (old?.nodeName !== fresh.nodeName || old.id !== fresh.id) node.insertBefore(fresh, old ?? null);
    else if (old.nodeType === Node.TEXT_NODE && old.data !== fresh.data) old.data = fresh.data;
    else if (!old.isEqualNode(fresh)) {
      for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      patch(old, fresh);
    }
  });
  while (node.childNodes.length > all.length) node.lastChild.remove();
}

function linkReports(within) {
  for (const link of within.querySelectorAll("[data-report]")) {
    Object.assign(link, { href: `report?${new URLSearchParams(`token=${token}&${link.dataset.report}`)}`, target: "_blank" });
  }
}

function tell(id, text) {
  Object.assign(byId(id), { textContent: text, hidden: !text });
}

function draw(seen) {
  for (const [id, html] of Object.entries(seen.parts)) {
    const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
    linkReports(content);
    patch(byId(id), content);
  }
  byId("timeline").hidden = !seen.timeline;
  if (seen.timeline) {
    showTimeline(seen.timeline);
    document.querySelector("#timeline figcaption").textContent = seen.timeline.caption;
  }
  if (!seen.parts.job) byId("details").close();
  else if (!byId("details").open) byId("details").showModal();
  ({ asOf, sites } = seen);
  byId("as-of").textContent = `As of ${asOf}`;
}

async function look(changes = {}) {
  for (const [name, value] of Object.entries(changes)) value ? (query[name] = value) : delete query[name];
  clearTimeout(nextLook);
  asking?.abort();
  const mine = (asking = new AbortController());
  const giveUp = setTimeout(() => mine.abort(), PATIENCE_MS * (asOf ? 1 : 6));
  let trouble = "";
  try {
    const silence = "The connection to ecosched is lost. Check that `ecosched serve` and any ssh tunnel still run.";
    const seen = await call(`queue?${new URLSearchParams(query)}`, silence, { signal: mine.signal });
    if (mine === asking) draw(seen);
  } catch (error) {
    trouble = error.message + (asOf ? `\nWhat you see is from ${asOf}.` : "");
  }
  clearTimeout(giveUp);
  if (mine !== asking) return;
  if (trouble) {
    delete query.job;
    byId("details").close(); // or it would cover the message
  }
  tell("trouble", trouble);
  document.body.classList.toggle("stale", Boolean(trouble));
  document.title = `${trouble ? "Not connected" : "Queue"} · ecosched`;
  nextLook = setTimeout(() => document.hidden || look(), EVERY_MS);
}

function say(text) {
  clearTimeout(saidUntil);
  tell("said", text);
  saidUntil = setTimeout(() => tell("said", ""), SAID_MS + 30 * text.length);
}

async function send(order) {
  const silence = "ecosched did not answer, so this may or may not have been done. Check the job.";
  clearTimeout(saidUntil);
  tell("said", "Working…"); // a running job has 10 s to end, and a large sweep takes longer
  let text = "";
  try {
    ({ text } = await call("control", silence, { method: "POST", body: JSON.stringify(order) }));
  } finally {
    say(text);
    look();
  }
}

function control(button) {
  const { verb, question } = button.dataset;
  const { noun, id, name } = button.closest("tr").dataset;
  const order = { verb, [noun]: Number(id) };
  const isMove = verb === "move";
  if (!question && !isMove) return send(order).catch((error) => say(error.message));

  const form = byId("ask").querySelector("form");
  form.reset();
  form.site.replaceChildren(new Option("As it is", ""), ...sites.map((site) => new Option(site, site)));
  form.site.parentNode.hidden = sites.length < 2;
  byId("where").hidden = !isMove;
  byId("question").textContent = `${button.textContent} ${noun} ${id}, ${name}?`;
  byId("agree").textContent = `${button.textContent} ${noun} ${id}`;
  tell("consequence", question);
  tell("refusal", "");
  const agree = byId("agree");
  agree.disabled = false;
  const submit = async (event) => {
    event.preventDefault();
    agree.disabled = true;
    const refusal = await send(isMove ? { ...order, options: Object.fromEntries(new FormData(form)) } : order).catch((error) => error.message);
    // It may take seconds, and by then the user may have gone on to something else.
    if (form.onsubmit !== submit || !byId("ask").open) return refusal && say(refusal);
    agree.disabled = false;
    refusal ? tell("refusal", refusal) : byId("ask").close();
  };
  form.onsubmit = submit;
  byId("ask").showModal();
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.verb) control(button);
  else if (button?.dataset.open) look({ ...(button.dataset.open === "sweep" && { page: "" }), [button.dataset.open]: button.value });
  else if (button && "close" in button.dataset) button.closest("dialog").close();
});
byId("details").addEventListener("close", () => query.job && look({ job: "" }));
byId("said").addEventListener("click", () => tell("said", ""));
byId("show").addEventListener("change", ({ target }) => look({ show: target.value, page: "" }));
let typing;
byId("search").addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(() => look({ search: target.value, page: "" }), TYPING_MS);
});
document.addEventListener("visibilitychange", () => document.hidden || look());

linkReports(document);
look({ search: byId("search").value, show: byId("show").value });
