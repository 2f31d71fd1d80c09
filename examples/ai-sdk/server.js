import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { serve } from "@hono/node-server";
import { serveStatic } from "@hono/node-server/serve-static";
import { convertToModelMessages, streamText } from "ai";
import { Hono } from "hono";

const baseURL = "http://127.0.0.1:8000/v1";
const { data: models } = await (await fetch(`${baseURL}/models`)).json();

// A hint and a completion both go through here, so their requests can't differ.
async function ask(messages, settings = {}) {
  const provider = createOpenAICompatible({ name: "earlyfill", baseURL, ...settings });
  return streamText({
    model: provider(models[0].id),
    messages: await convertToModelMessages(messages),
    ...(settings.fetch && { maxRetries: 0, onError() {} }), // a hint gets no reply to read
  });
}

const app = new Hono();

app.post("/api/chat", async (c) => {
  const { messages } = await c.req.json();
  return (await ask(messages)).toUIMessageStreamResponse();
});

app.post("/api/hint", async (c) => {
  const { id, messages } = await c.req.json();
  const headers = { "X-Earlyfill-Channel": id };
  if (messages) {
    const asHint = (_url, request) => fetch(`${baseURL}/chat/hints`, request);
    await (await ask(messages, { headers, fetch: asHint })).consumeStream();
  } else {
    await fetch(`${baseURL}/chat/hints`, { method: "DELETE", headers });
  }
  return c.body(null, 204);
});

app.get("/", serveStatic({ path: "index.html" }));
app.get("/dist/app.js", serveStatic());
serve({ fetch: app.fetch, hostname: "127.0.0.1", port: 8080 });
