// The decisions form: a text, and the questions to ask about it.

import { post } from "./api.js";
import { announce, byId } from "./dom.js";
import * as format from "./format.js";
import { chosenModel } from "./models.js";
import { Question } from "./question.js";
import { session } from "./session.js";

const EXAMPLE = {
  text: "The lid cracked on day two, and hot water leaked all over the table. I want a refund.",
  questions: [
    { kind: "choice", wording: "What does the customer want?", options: ["a refund", "a recipe", "a manual"] },
    { kind: "noul", wording: "Is the product damaged?" },
    { kind: "score", wording: "How serious is the problem?", options: ["trivial", "annoying", "dangerous"] },
  ],
};

const [form, state, list, button] = ["decision", "state", "questions", "decide"].map(byId);
const [error, figures, addButton] = ["decision-error", "decision-figures", "add-question"].map(byId);
let questions = [];
let awaited = null; // the body of the request whose answers are wanted

export function startDecisions() {
  state.value = EXAMPLE.text;
  for (const example of EXAMPLE.questions) add(example);
  addButton.addEventListener("click", () => add({}).focus());
  form.addEventListener("submit", decide);
  form.addEventListener("input", clear);
  session.addEventListener("changed", clear);
  byId("model").addEventListener("change", clear);
}

function add(fields) {
  const question = new Question(fields, () => remove(question));
  questions.push(question);
  list.append(question.element);
  renumber();
  return question;
}

function remove(question) {
  questions = questions.filter((other) => other !== question);
  question.element.remove();
  renumber();
  addButton.focus();
}

function renumber() {
  questions.forEach((question, index) => question.place(index + 1, questions.length > 1));
  clear();
}

/** Bars never stand beside a text or a question that they do not answer. */
function clear() {
  wait(null);
  error.textContent = figures.textContent = "";
  for (const question of questions) question.clear();
}

function wait(body) {
  awaited = body;
  button.setAttribute("aria-disabled", body !== null); // `disabled` would drop the focus
  if (body) figures.textContent = "Deciding…";
}

async function decide(event) {
  event.preventDefault();
  if (awaited) return;
  // The ids are the numbers on the page, since the server's errors name them.
  const numbered = Object.fromEntries(questions.map((question, index) => [index + 1, question]));
  const body = { model: chosenModel(), state: state.value, questions: numbered };
  const sentAt = performance.now();
  clear();
  wait(body);
  try {
    const reply = await post("v1/systemone", body);
    if (awaited === body) show(reply, performance.now() - sentAt);
  } catch (failure) {
    if (awaited !== body) return;
    clear();
    error.textContent = failure.message;
  }
}

function show({ answers, usage }, ms) {
  wait(null);
  figures.textContent = `${format.count(usage.input_tokens, "token")} in ${format.duration(ms)}`;
  announce(questions.map((question, index) => `Question ${index + 1}: ${question.show(answers[index + 1])}.`).join(" "));
}
