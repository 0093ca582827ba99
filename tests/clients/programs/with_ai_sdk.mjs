// As the Python programs: see common.py.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const settings = { baseURL: "http://127.0.0.1:8000/v1", apiKey: "none" };
const models = {
  responses: createOpenAI(settings)("m"),
  chat: createOpenAI(settings).chat("m"),
  messages: createAnthropic(settings)("m"),
};
const weather = tool({
  description: "Gives the weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `Sunny in ${city}`,
});

for (const run of process.argv.slice(2)) {
  const [protocol, manner] = run.split(":");
  const [messages, answers] = [[], []];
  for (const city of ["Paris", "Rome"]) {
    messages.push({ role: "user", content: `What is the weather in ${city}?` });
    const options = { model: models[protocol], messages, tools: { weather }, stopWhen: stepCountIs(3) };
    const result = manner === "stream" ? streamText(options) : await generateText(options);
    answers.push(await result.text);
    messages.push(...(await result.responseMessages));
  }
  console.log(JSON.stringify(answers));
}
