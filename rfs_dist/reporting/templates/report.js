"use strict";
// The searchable list of questions. Users' text is only assigned to textContent, so that it is
// never parsed as markup.
const PAGE_SIZE = 50;
const CHECK_MARK = "\u2713";
const PREDICTION_MARK = "\u25b8";
const OUTCOME_FILTERS = {
  all: () => true,
  right: ({ credits }) => credits.at(-1) > 0,
  wrong: ({ credits }) => credits.at(-1) < 1,
  gained: ({ credits: [a, b] }) => b > a,
  lost: ({ credits: [a, b] }) => b < a,
  truncated: ({ completions }) => completions.some(({ finish }) => finish === "length"),
  unanswered: ({ completions }) => completions.some(({ answer }) => answer === null),
};

const getElement = (id) => document.getElementById(id);
const controls = ["search", "subject", "outcome"].map(getElement);
const questions = JSON.parse(getElement("question-data").textContent).map(parseQuestion);
let matches = [];
let appliedState = null;

// `row` comes from `_serialize_questions`. An answer is null if its run lacks the question.
function parseQuestion(row) {
  const [subset, index, text, choices, gold, answerRows] = row;
  const answers = answerRows.map((answerRow) => answerRow && parseAnswer(answerRow));
  return {
    subset, index, text, choices, gold, answers,
    completions: answers.flatMap((answer) => answer?.completions ?? []),
    credits: answers.map((answer) => answer?.credit),
    label: `${subset} ${index}`,
  };
}

function parseAnswer([prediction, scores, credit, completions]) {
  return { prediction, scores, credit, completions };
}

function applyFilters() {
  const [query, subset, outcome] = controls.map((control) => control.value);
  const state = JSON.stringify([query, subset, outcome]);
  if (state === appliedState) return;
  appliedState = state;
  matches = searchQuestions(normalizeText(query).trim()).filter(
    (question) => (!subset || question.subset === subset) && OUTCOME_FILTERS[outcome](question),
  );
  const [matchCount, totalCount] = [matches, questions].map((list) => list.length.toLocaleString("en"));
  getElement("count").textContent =
    `${matchCount} of ${totalCount} questions. ` +
    `${CHECK_MARK} marks the correct answer, and ${PREDICTION_MARK} the model's.`;
  getElement("questions").replaceChildren();
  showNextPage();
}

// Return the questions whose label equals `query`, or else those that contain all of its words.
function searchQuestions(query) {
  if (!query) return questions;
  for (const question of questions) question.normalized ??= normalizeQuestion(question);
  const labelMatches = questions.filter(({ normalized }) => normalized.label === query);
  if (labelMatches.length) return labelMatches;
  const words = query.split(" ");
  return questions.filter(({ normalized }) => words.every((word) => normalized.text.includes(word)));
}

function normalizeQuestion({ label, text, choices, gold, completions }) {
  const parts = [label, text, ...(choices.length ? choices : [gold]), ...completions.map((item) => item.text)];
  return { label: normalizeText(label), text: normalizeText(parts.join(" ")) };
}

// Remove differences in case, accents, quotes, dashes, underscores and white space.
function normalizeText(text) {
  return text
    .replace(/[\u2018\u2019\u02bc\u00b4\u2032`]/g, "'")
    .replace(/[\u201c\u201d\u201e]/g, '"')
    .normalize("NFKD")
    .replace(/[\u0300-\u036f]/g, "")
    .replace(/[\u2010-\u2015\u2212]/g, "-")
    .replace(/[\s_]+/g, " ")
    .toLowerCase();
}

function showNextPage() {
  const start = getElement("questions").childElementCount;
  matches.slice(start, start + PAGE_SIZE).forEach(appendQuestion);
  getElement("more").hidden = start + PAGE_SIZE >= matches.length;
}

function appendQuestion(question) {
  const article = appendElement(getElement("questions"), "article");
  appendElement(article, "div", question.label, "muted");
  appendElement(article, "p", question.text);
  if (question.choices.length) appendChoices(article, question);
  else appendElement(article, "p", `${question.gold} ${CHECK_MARK}`, "gold");
  question.answers.forEach((answer, runIndex) => {
    const prefix = question.answers.length > 1 ? `run ${"AB"[runIndex]}: ` : "";
    for (const completion of answer?.completions ?? []) appendCompletion(article, prefix, completion);
  });
}

function appendChoices(article, question) {
  const table = appendElement(article, "table");
  const header = appendElement(table, "tr");
  const scoreHeadings = question.answers.length > 1 ? ["A's score", "B's score"] : ["score"];
  for (const heading of ["", ...scoreHeadings]) appendElement(header, "th", heading);
  question.choices.forEach((choice, choiceIndex) => {
    const letter = String.fromCharCode(65 + choiceIndex);
    const isGold = letter === question.gold;
    const row = appendElement(table, "tr", "", isGold ? "gold" : "");
    appendElement(row, "td", `${letter}. ${choice}${isGold ? ` ${CHECK_MARK}` : ""}`);
    for (const answer of question.answers) {
      const isPredicted = answer?.prediction === letter;
      const score = `${isPredicted ? `${PREDICTION_MARK} ` : ""}${answer?.scores[choiceIndex] ?? ""}`;
      appendElement(row, "td", score, isPredicted ? "predicted" : "");
    }
  });
}

function appendCompletion(article, prefix, completion) {
  const { answer, correct, finish, num_tokens: tokenCount, text } = completion;
  const details = appendElement(article, "details", "", "completion");
  const grade = answer === null ? "no answer" : `${answer} (${correct ? "right" : "wrong"})`;
  const suffix = finish === "length" ? ", at the limit" : "";
  appendElement(details, "summary", `${prefix}${grade}; ${tokenCount} tokens${suffix}`);
  appendElement(details, "p", text);
}

function appendElement(parent, tag, textContent = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent, className }));
}

for (const control of controls) control.addEventListener("input", applyFilters);
getElement("more").addEventListener("click", showNextPage);
// After Back, a browser restores the controls' values without firing an input event.
for (const event of ["pageshow", "popstate"]) addEventListener(event, () => setTimeout(applyFilters));
applyFilters();
