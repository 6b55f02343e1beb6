// HTTP client for the server that delivered the page.

const READ_TIMEOUT_MS = 8000;
const WRITE_TIMEOUT_MS = 40000;
const TOKEN_KEY = "token";

/** `status` is the HTTP status code, or 0 if no response arrived. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Session storage is scoped to this tab and origin, including the port. */
export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

/** Move a `#token=` fragment out of the address bar, and return whether there was one. */
export function consumeUrlToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get(TOKEN_KEY);
  if (!token) return false;
  setToken(token);
  history.replaceState(null, "", location.origin + location.pathname);
  return true;
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Resolve to the response's JSON, or to null for an empty body. Reject with a `RequestError`. */
export async function sendRequest(method, path, body, token = sessionStorage.getItem(TOKEN_KEY)) {
  const isJson = body !== undefined && !(body instanceof Blob);
  // A relative URL would inherit the page's user name and password, which fetch rejects.
  const response = await fetch(location.origin + location.pathname + path, {
    method,
    body: isJson ? JSON.stringify(body) : body,
    headers: {
      "X-Requested-With": "fetch", // a 401 response then does not open the browser's password dialog
      ...(isJson && { "Content-Type": "application/json" }),
      ...(token && { Authorization: `Bearer ${token}` }),
    },
    credentials: token ? "omit" : "same-origin",
    signal: AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : WRITE_TIMEOUT_MS),
  }).catch(() => {
    throw new RequestError("the server does not respond", 0);
  });
  const content = await response.json().catch(() => null);
  // /health responds with 503 and its usual body while no source delivers frames.
  if (response.ok || content?.status === "down") return content;
  throw new RequestError(content?.detail ?? `the server responded with status ${response.status}`, response.status);
}

export const getJson = (path) => sendRequest("GET", path);
export const postJson = (path, body) => sendRequest("POST", path, body);
export const deleteResource = (path) => sendRequest("DELETE", path);
