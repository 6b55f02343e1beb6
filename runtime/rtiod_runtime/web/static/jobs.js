// Submission of model changes, at most once each.

import { postJson } from "./api.js";
import { requestConfirmation } from "./components.js";
import { getElement } from "./dom.js";
import { getJobs, isPending, notifySubscribers, reportErrors, requestPoll, state } from "./state.js";

const requestsInFlight = new Map(); // promises by request key
const submittedJobIds = new Map(); // by request key

const createRequestKey = (path, body) => JSON.stringify([path, body]);
const findPendingJob = (key) => getJobs().find((job) => job.id === submittedJobIds.get(key) && isPending(job));

/** Return whether this exact request is in flight or queued. */
export function isSubmitted(path, body) {
  const key = createRequestKey(path, body);
  return requestsInFlight.has(key) || Boolean(findPendingJob(key));
}

/** Queue a change, and resolve to its job. Repeating a pending request resolves to the existing job. */
export async function submitJob(path, body) {
  const key = createRequestKey(path, body);
  if (isSubmitted(path, body)) return requestsInFlight.get(key) ?? findPendingJob(key);
  requestsInFlight.set(key, postJson(path, body));
  try {
    const job = await requestsInFlight.get(key);
    submittedJobIds.set(key, job.id);
    if (!getJobs().some(({ id }) => id === job.id)) state.updates?.jobs.push(job);
    return job;
  } finally {
    requestsInFlight.delete(key);
    notifySubscribers();
    requestPoll();
  }
}

/** As `submitJob`, but show a failure as an alert and resolve to undefined. */
export const requestChange = (path, body) => reportErrors("The change was refused", () => submitJob(path, body));

/** As `requestChange`, once the user has confirmed `dialog` (see `requestConfirmation`). */
export async function confirmChange(dialog, path, body) {
  if (await requestConfirmation(dialog)) focusJob(await requestChange(path, body));
}

/** Move keyboard focus to the card of `job`, if any, so that Cancel or Undo is the next Tab stop. */
export function focusJob(job) {
  if (job) getElement(`job-${job.id}`)?.focus({ preventScroll: true });
}
