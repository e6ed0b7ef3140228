// drive.cjs RUNS: as drive.py, for Vercel's AI SDK.
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { openai } = require("@ai-sdk/openai");
const { createOpenAICompatible } = require("@ai-sdk/openai-compatible");
const { z } = require("zod");

const stateless = { store: false, forceReasoning: true, reasoningSummary: "auto" };
const CLIENTS = {
  "ai-sdk-responses": { model: openai("gpt-oss") },
  "ai-sdk-stateless": { model: openai("gpt-oss"), providerOptions: { openai: stateless } },
  "ai-sdk-chat": { model: openai.chat("gpt-oss") },
  "ai-sdk-compatible": {
    model: createOpenAICompatible({
      name: "trtllm",
      baseURL: process.env.OPENAI_BASE_URL,
      apiKey: process.env.OPENAI_API_KEY,
    })("gpt-oss"),
  },
};

async function main(runs) {
  for (const [client, prompt, streamed] of runs) {
    const run = streamed ? streamText : generateText;
    const calls = [];
    const execute = ({ city }) => `Forecast ${calls.push(city)}`;
    const tools = { get_weather: tool({ inputSchema: z.object({ city: z.string() }), execute }) };
    const result = await run({ ...CLIENTS[client], prompt, tools, stopWhen: stepCountIs(9), maxRetries: 0 });
    for await (const part of result.fullStream ?? []) if (part.type.endsWith("error")) throw part.error;
    console.log(JSON.stringify({ answer: await result.text, calls }));
  }
}

main(JSON.parse(process.argv[2]));
