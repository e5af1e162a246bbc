// Approvals, questions and doubts, as they were asked and answered.

import { h } from "../lib/dom.js";
import { asText, isNested } from "../lib/json.js";
import { text } from "../parts/values.js";

const RESOLUTIONS = {
  "step.done": "said that it had happened",
  "step.withdrawn": "said that it had not happened",
  "step.failed": "failed the step",
};

/** An approval's step as { asked, tool, message, answer, error }. `answer` is missing while it is open. */
export const approvalOf = ({ request, shown, output, error }) => ({
  asked: request?.args,
  tool: shown?.tool,
  message: shown?.message,
  answer: output,
  error: error?.message,
});

export const approvalState = ({ answer }, otherwise) => (answer?.approved === false ? "failed" : otherwise);

export function approvalView({ asked, tool, message, answer, error }) {
  const changes = answer?.args ? changedArguments(asked, answer.args) : [];
  const verdict = answer && `${answer.by} ${answer.approved ? "approved" : "rejected"} ${tool ?? "it"}`;
  return [
    h("strong", verdict ?? `Approval of ${tool ?? "a step"} was asked for`, changes.length > 0 && ", with changes"),
    message && h(".muted", text(message)),
    changes.length > 0 && h("ul", changes.map(change)),
    answer?.comment && quote(`${answer.by} said`, answer.comment),
    error && text(error),
  ];
}

export const questionOf = ({ request, output }) => ({ question: request?.question, answer: output });

export function questionView({ question, answer }) {
  return [quote("The agent asked", question), answer && quote(`${answer.by} answered`, answer.text)];
}

/** `end` is the event that a person's answer to a doubt led to. */
export const resolutionOf = (trace, end) => `${trace.mail.get(end.mail)?.by} ${RESOLUTIONS[end.kind]}.`;

const quote = (who, said) => [h("strong", who), text(asText(said))];

function changedArguments(asked, given) {
  if (!isNested(asked) || !isNested(given)) return [["arguments", asked, given]];
  const pairs = Object.keys({ ...asked, ...given }).map((name) => [name, asked[name], given[name]]);
  return pairs.filter(([, before, after]) => JSON.stringify(before) !== JSON.stringify(after));
}

function change([name, before, after]) {
  const value = (element, each) => h(element, each === undefined ? "nothing" : h("code", JSON.stringify(each)));
  return h("li", h("code", name), " from ", value("del", before), " to ", value("ins", after));
}
