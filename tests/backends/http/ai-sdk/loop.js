// A tool loop on the AI SDK's default provider, which takes its address from OPENAI_BASE_URL.
import { openai } from "@ai-sdk/openai";
import { generateText, jsonSchema, stepCountIs, tool } from "ai";

const inputSchema = jsonSchema({ type: "object", properties: {} });
const { steps } = await generateText({
  model: openai("smol:tools"),
  prompt: "Weather?",
  temperature: 0,
  maxOutputTokens: 60,
  tools: { weather: tool({ inputSchema, execute: async () => "Sunny" }) },
  stopWhen: stepCountIs(2),
});
console.log(JSON.stringify(steps.map((each) => [each.text, each.toolResults.map((r) => r.output)])));
