// The page's copy of the server state, and the polling loop that updates it.

import { consumeUrlToken, getJson, sleep } from "./api.js";

const POLL_INTERVAL_MS = 1000;
const BUSY_POLL_INTERVAL_MS = 300;

export const state = {
  connected: false,
  unauthorized: false, // the server responds, and rejects the page's token
  health: null,
  updates: null,
  access: null,
  model: null,
  catalogue: [],
  versions: [],
  changes: null,
  fleet: null, // null without --fleet
  errors: new Map(), // messages by the title of the failed operation
};

const subscribers = [];
const loadedStamps = new Map();
let resolveWakeUp = () => {};

export const subscribe = (subscriber) => subscribers.push(subscriber);
export const notifySubscribers = () => subscribers.forEach((subscriber) => subscriber());
export const canWrite = () => Boolean(state.access?.may_write);
export const isPending = (job) => job.state === "waiting" || job.state === "running";
export const getJobs = () => state.updates?.jobs ?? [];
export const requestPoll = () => resolveWakeUp();

export function invalidateState() {
  loadedStamps.clear();
  requestPoll();
}

/** Await `operation()`. On failure, resolve to undefined and show the error until the same `title` succeeds. */
export async function reportErrors(title, operation) {
  try {
    const result = await operation();
    if (state.errors.delete(title)) notifySubscribers();
    return result;
  } catch (error) {
    state.errors.set(title, error.message);
    notifySubscribers();
  }
}

/** Load `/name` into `state[name]`, unless it was already loaded at this `stamp`. */
async function loadResource(name, stamp) {
  if (loadedStamps.get(name) === stamp) return;
  await reportErrors(`The ${name} could not be loaded`, async () => {
    state[name] = await getJson(name);
    loadedStamps.set(name, stamp);
  });
}

async function pollServer() {
  try {
    state.health = await getJson("health");
  } catch (error) {
    Object.assign(state, { connected: false, unauthorized: error.status === 401 });
    loadedStamps.clear();
    return;
  }
  const now = performance.now();
  await loadResource("updates", now);
  const modelStamp = `${state.health.model_version} ${state.health.model_id}`;
  const serverStamp = state.updates?.server_id ?? null;
  await Promise.all([
    loadResource("access", serverStamp),
    loadResource("model", modelStamp),
    loadResource("catalogue", modelStamp),
    loadResource("versions", `${modelStamp} ${state.updates?.history_stamp}`),
    loadResource("changes", modelStamp),
    loadResource("fleet", state.fleet ? now : serverStamp),
  ]);
  Object.assign(state, { connected: true, unauthorized: false });
}

export async function runPollLoop() {
  consumeUrlToken();
  addEventListener("hashchange", () => consumeUrlToken() && invalidateState());
  document.addEventListener("visibilitychange", requestPoll);
  for (;;) {
    const wakeUp = new Promise((resolve) => (resolveWakeUp = resolve));
    if (!document.hidden) {
      await pollServer();
      notifySubscribers();
    }
    const currentVersion = state.versions.find((entry) => entry.current)?.version;
    const isReloading = !state.health?.problem && currentVersion !== state.health?.model_version;
    const isBusy = state.connected && (isReloading || getJobs().some(isPending));
    await Promise.race([wakeUp, sleep(isBusy ? BUSY_POLL_INTERVAL_MS : POLL_INTERVAL_MS)]);
  }
}
