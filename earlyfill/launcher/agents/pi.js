// pi takes a provider only from its settings or from an extension, such as this one.
export default function (pi) {
  const { EARLYFILL_AGENT_URL: baseUrl, EARLYFILL_AGENT_MODEL: id } = process.env;
  const cost = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };
  const limits = { contextWindow: 128_000, maxTokens: 16_384 }; // pi's own defaults
  pi.registerProvider("earlyfill", {
    baseUrl,
    apiKey: "EARLYFILL_AGENT_KEY",
    api: "openai-completions",
    models: [{ id, name: id, reasoning: false, input: ["text"], cost, ...limits }],
  });
}
