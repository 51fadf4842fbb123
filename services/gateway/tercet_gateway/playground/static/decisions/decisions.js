// The decisions form: a text with any attachments, and the questions to ask about them.

import { post, STALL_MS } from "../common/api.js";
import { announce, byId } from "../common/dom.js";
import * as format from "../common/format.js";
import { session } from "../common/session.js";
import { load, save } from "../common/storage.js";
import { Undo } from "../common/undo.js";
import { chosenModel, whenReadyAgain } from "../frame/models.js";
import { blame, excess } from "../media/refusals.js";
import { Tray } from "../media/tray.js";
import { Question } from "./question.js";

const EXAMPLE = {
  text: "The lid cracked on day two, and hot water leaked all over the table. I want a refund.",
  questions: [
    { kind: "choice", wording: "What does the customer want?", options: ["a refund", "a recipe", "a manual"] },
    { kind: "noul", wording: "Is the product damaged?" },
    { kind: "score", wording: "How serious is the problem?", options: ["trivial", "annoying", "dangerous"] },
  ],
};
const STORED = "decision-v1";
const MEDIA_FIELDS = { image: "images", video: "videos", audio: "audio" };

const [form, state, list, button, cancelButton] = ["decision", "state", "questions", "decide", "cancel"].map(byId);
const [error, status, addButton] = ["decision-error", "decision-figures", "add-question"].map(byId);
const tray = new Tray(byId("decision-attach"), state);
const undo = new Undo(byId("decision-actions"));
let questions = [];
let lastEdited = null; // the question whose answer is brought into view
let deciding = null; // the AbortController of the request in progress
let failure = null; // the one that is showing

export function startDecisions() {
  list.before(tray.element);
  fill(load(STORED) ? JSON.parse(load(STORED)) : EXAMPLE);
  addButton.addEventListener("click", () => insert(newQuestion({}), questions.length));
  cancelButton.addEventListener("click", () => clear("Cancelled."));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    decide();
  });
  form.addEventListener("input", ({ target }) => edited(questions.find(({ element }) => element.contains(target))));
  byId("model").addEventListener("change", () => clear(deciding ? "Cancelled, since you chose another model." : ""));
  whenReadyAgain(() => failure?.temporary && clear());
  session.addEventListener("changed", () => clear());
  session.addEventListener("forgotten", () => {
    save(STORED, "");
    undo.clear();
    fill(EXAMPLE);
  });
}

function fill(saved) {
  state.value = saved.text;
  questions = saved.questions.map(newQuestion);
  list.replaceChildren(...questions.map(({ element }) => element));
  renumber();
}

function newQuestion(fields) {
  const question = new Question(fields, () => remove(question));
  return question;
}

function insert(question, index) {
  list.insertBefore(question.element, questions[index]?.element ?? null);
  questions.splice(index, 0, question);
  renumber();
  edited(question);
  question.focus();
}

function remove(question) {
  const index = questions.indexOf(question);
  questions.splice(index, 1);
  question.element.remove();
  renumber();
  edited();
  undo.offer(`Question ${index + 1} was removed.`, () => insert(question, index));
  addButton.focus();
}

function renumber() {
  questions.forEach((question, index) => question.place(index + 1, questions.length > 1));
}

function edited(question) {
  lastEdited = question;
  state.required = !tray.attachments.length;
  save(STORED, JSON.stringify({ text: state.value, questions: questions.map(({ fields }) => fields) }));
  // The word that a decision was cancelled stays while the user goes on typing.
  const cancelled = "Cancelled, since you made a change. Press Decide again.";
  clear(deciding || status.textContent === cancelled ? cancelled : "");
}

/** Bars never stand beside a text or a question that they do not answer, and no request runs for one. */
function clear(note = "") {
  deciding?.abort();
  setDeciding(null);
  failure = null;
  error.textContent = "";
  status.textContent = note;
  for (const question of questions) question.clear();
}

function setDeciding(controller) {
  deciding = controller;
  if (document.activeElement === cancelButton) button.focus();
  cancelButton.hidden = !deciding;
  button.setAttribute("aria-disabled", Boolean(deciding)); // `disabled` would drop the focus
}

async function decide() {
  if (deciding || !tray.check(() => form.requestSubmit())) return;
  // The ids are the numbers on the page, since the server's errors name them.
  const numbered = Object.fromEntries(questions.map((question, index) => [index + 1, question]));
  const body = { model: chosenModel(), state: state.value, questions: numbered };
  for (const { kind, url } of tray.attachments) (body[MEDIA_FIELDS[kind]] ??= []).push(url);
  const sentAt = performance.now();
  clear("Deciding…");
  setDeciding(new AbortController());
  const { signal } = deciding;
  const slow = setTimeout(() => signal.aborted || (status.textContent = "Waiting for a worker…"), STALL_MS);
  try {
    const reply = await post("v1/systemone", body, signal);
    if (!signal.aborted) show(reply, performance.now() - sentAt);
  } catch (refusal) {
    if (signal.aborted) return;
    clear();
    failure = refusal;
    error.textContent = explain(failure, tray.attachments);
  } finally {
    clearTimeout(slow);
  }
}

function explain(refusal, sent) {
  const tooLong = refusal.tooLong || refusal.original?.startsWith("The state and question ");
  if (tooLong && sent.length) return `${excess(refusal)} You can shorten the text, or attach fewer or smaller files.`;
  return (blame(refusal, sent) ?? refusal).message;
}

function show({ answers, diagnostics, usage }, ms) {
  setDeciding(null);
  status.textContent = `${format.count(usage.input_tokens, "token")} in ${format.duration(ms)}`;
  const said = questions.map((question, index) => question.show(answers[index + 1], diagnostics[index + 1]));
  announce(said.map((words, index) => `Question ${index + 1}: ${words}.`).join(" "));
  (questions.includes(lastEdited) ? lastEdited : questions[0]).revealAnswer();
}
