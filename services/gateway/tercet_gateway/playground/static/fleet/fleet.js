// The fleet view: each model with its workers, and news of those that left or joined.

import { byId, copyOf, setChildren, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { poll } from "../common/poll.js";
import { session } from "../common/session.js";
import { WorkerCard } from "./worker-card.js";

const EVERY_MS = 1000;
const GAP_MS = 5000; // between two looks, beyond which the page cannot say when something happened
const NEWS_MS = 60_000;
const MOST_NEWS = 4;
const REFUSALS = { 401: "The fleet needs a key.", 403: "Only an admin's key may see the fleet." };

const [summary, note, list, news] = ["fleet-summary", "fleet-note", "fleet-models", "fleet-news"].map(byId);
let sections = new Map(); // by model name
let cards = null; // by worker id; null before the first look, whose workers are no news
let lookedAt = 0; // by the wall clock, which goes on while the machine sleeps

export function startFleet() {
  session.addEventListener("locked", () => showFailure({ status: 401 }));
  session.addEventListener("forgotten", () => showFailure({ status: 401 }));
  document.addEventListener("visibilitychange", () => (lookedAt = 0));
  poll("v1/fleet", show, showFailure);
}

function showFailure({ status, message }) {
  if (status in REFUSALS) {
    cards = null;
    list.replaceChildren();
    news.replaceChildren();
  }
  list.classList.add("stale");
  setText(summary, "");
  setText(note, REFUSALS[status] ?? (list.children.length ? `${message} This is the last that it said.` : message));
  return status === 403 ? Infinity : EVERY_MS;
}

function show({ in_progress, redis, models, weights, workers }) {
  updateCards(workers, Date.now() - lookedAt < GAP_MS);
  lookedAt = Date.now();
  // A worker that is finishing its last requests may outlast its model's entry.
  const named = new Map(workers.map(({ model }) => [model, { name: model }]));
  for (const model of models) named.set(model.name, model);
  sections = new Map([...named.keys()].sort().map((name) => [name, sections.get(name) ?? copyOf("model")]));
  for (const [name, section] of sections) {
    showModel(section, named.get(name), sharesOf(name, weights), workers.filter(({ model }) => model === name));
  }
  setChildren(list, [...sections.values()].map(({ root }) => root));
  list.classList.remove("stale");
  setText(note, sections.size ? "" : "The server is starting.");
  setText(summary, `${format.count(in_progress, "request")} in progress${redis ? ` · Redis ${redis}` : ""}`);
  return EVERY_MS;
}

/** Of the names that point at this version and at others. */
function sharesOf(version, weights) {
  const split = Object.entries(weights).filter(([, own]) => Object.hasOwn(own, version) && Object.keys(own).length > 1);
  return split.map(([name, own]) => {
    const total = Object.values(own).reduce((sum, weight) => sum + weight);
    return `${Number(((100 * own[version]) / total).toPrecision(3))}% of ${name}`;
  });
}

function showModel(section, { name, task = "generate", ready, hidden, renders = 0, backlog = 0 }, shares, workers) {
  const facts = [format.count(workers.length, "worker"), format.count(renders, "render"), `backlog ${format.number(backlog)}`];
  setText(section.name, name);
  setText(section.facts, [...shares, ...(task === "generate" ? [] : [task]), ...facts].join(" · "));
  setText(section.trouble, hidden ? "Being added or removed." : ready ? "" : "Starting, or waiting for a worker or a render.");

  const now = performance.now();
  const own = workers.map(({ id }) => cards.get(id));
  own.forEach((card, index) => card.show(workers[index], task === "generate", now));
  const peak = Math.max(1, ...own.map((card) => card.peakRate));
  for (const card of own) card.drawHistory(peak, now);
  setChildren(section.workers, own.map((card) => card.element));
}

/** `watched` is whether the last look was a moment ago. */
function updateCards(workers, watched) {
  const before = cards;
  cards = new Map(workers.map((worker) => [worker.id, before?.get(worker.id) ?? new WorkerCard(worker)]));
  for (const { id, engine, role } of workers) {
    // A gateway's restart may change the number.
    cards.get(id).name = `${{ prefill: "Prefill worker", decode: "Decode worker" }[role] ?? "Worker"} ${engine}`;
  }
  if (!watched) for (const card of cards.values()) card.forgetHistory();
  if (!before) return;
  for (const [id, card] of before) if (!cards.has(id)) report(card, "left", watched);
  for (const [id, card] of cards) if (!before.has(id)) report(card, "joined", watched);
}

function report({ name, shortId }, deed, watched) {
  const { root, time, text } = copyOf("news");
  root.classList.add(deed);
  time.textContent = watched ? new Date().toLocaleTimeString("en", { hourCycle: "h23" }) : "";
  text.textContent = `${name} (${shortId}) ${deed}.`;
  news.append(root);
  if (news.children.length > MOST_NEWS) news.firstElementChild.remove();
  setTimeout(() => root.remove(), NEWS_MS);
}
