// Calls the server.

import { apiKey, askForKey } from "./key.js";

export async function listModels() {
  return (await (await requestWithKey("v1/models")).json()).data;
}

/** Returns the body of `/stats`. It is polled, so it never asks for the key. */
export async function readStats() {
  return (await request("stats")).json();
}

/** Yields the chunks of a streamed reply. It throws if the stream fails or is cut short. */
export async function* streamChat(model, messages, signal) {
  const body = { model, messages, stream: true, stream_options: { include_usage: true } };
  const options = { method: "POST", body: JSON.stringify(body), signal };
  const response = await requestWithKey("v1/chat/completions", options);
  for await (const line of lines(response.body)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection was lost before the reply ended.");
}

/** Yields the whole lines of a stream, until it ends or breaks. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const parts = (unfinished + value).split("\n");
    unfinished = parts.pop();
    yield* parts;
  }
}

/** The error of a request that lacks the right API key. */
class KeyError extends Error {}

/** Makes a request, and repeats it for as long as it is refused and the user gives another key. */
async function requestWithKey(path, options) {
  for (;;) {
    try {
      return await request(path, options);
    } catch (error) {
      if (!(error instanceof KeyError && (await askForKey()))) throw error;
    }
  }
}

/** Returns a successful response, or throws an error to show, with any `status`. */
async function request(path, options = {}) {
  const headers = { "content-type": "application/json" };
  // This header leaves `Authorization` free for a proxy's own login.
  if (apiKey() !== null) headers["x-api-key"] = apiKey();
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError("The server needs its API key.");
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}
