// The requests that write replies. They live outside React, so a reply goes on while another
// conversation is shown.

import {
  addPrompt,
  after,
  type Card,
  type Chat,
  type Column,
  hasWords,
  type Prompt,
  prompts,
  removeReply,
  type Reply,
  saveReply,
  type Turn,
} from "./chats";
import { countUnseen, history } from "./history";
import { BASE, Refused, streamChat } from "./server";
import type { Settings } from "./settings";

/** This tab's, by the id of their reply. */
const requests = new Map<string, AbortController>();

export function isWriting(card: Card): boolean {
  return card.tries.some((reply) => requests.has(reply.id));
}

export function isBusy(chat: Chat): boolean {
  return chat.turns.some((turn) => turn.cards.some(isWriting));
}

export function stop(chat: Chat) {
  const cards = chat.turns.flatMap((turn) => turn.cards);
  cards.flatMap((card) => card.tries).forEach((reply) => requests.get(reply.id)?.abort());
}

export function send(chat: Chat, text: string, settings: Settings) {
  const prompt = addPrompt(chat, text);
  // Both columns draw the same noise, so they differ only where the training made them.
  const seeded = { ...settings, seed: settings.seed ?? Math.floor(Math.random() * 2 ** 31) };
  if (settings.compare) answer(chat.turns, prompt, "base", seeded);
  answer(chat.turns, prompt, "chosen", seeded);
}

/** Another try at one card of the last turn. */
export function retry({ turns }: Chat, card: Card, settings: Settings) {
  answer(turns.slice(0, -1), turns.at(-1)!.prompt, card.latest.column, settings, card);
}

async function answer(
  before: Turn[],
  prompt: Prompt,
  column: Column,
  settings: Settings,
  card?: Card,
) {
  const model = column === "base" ? BASE : settings.model;
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const body = {
    model,
    messages: [...system, ...history(before, prompt.text, column)],
    temperature: settings.temperature,
    top_p: settings.topP,
    top_k: settings.topK,
    seed: settings.seed,
    max_tokens: settings.maxTokens,
    clamp_max_tokens: true,
  };

  // It is shown until this try has words, and again if this try fails.
  const fallback = card && hasWords(card.shown) ? card.shown.id : undefined;
  let reply: Reply = {
    ...after(card?.latest),
    prompt: prompt.id,
    column,
    model,
    reasoning: "",
    text: "",
    state: "writing",
    unseen: countUnseen(before, column),
    shows: fallback,
  };
  const request = new AbortController();
  function amend(changes: Partial<Reply>) {
    reply = { ...reply, ...changes };
    if (reply.state !== "writing") requests.delete(reply.id);
    if (prompts().some(({ id }) => id === prompt.id)) return saveReply(reply);
    request.abort(); // The chat has been deleted, perhaps in another tab.
    removeReply(reply);
  }

  requests.set(reply.id, request);
  saveReply(reply);
  try {
    const figures = await streamChat(body, settings.key, request.signal, (delta) =>
      amend({
        model: delta.model,
        checkpoint: delta.checkpoint,
        reasoning: reply.reasoning + delta.reasoning,
        text: reply.text + delta.text,
        shows: delta.text || delta.reasoning ? undefined : reply.shows,
      }),
    );
    amend({ state: "done", figures });
  } catch (error) {
    if (request.signal.aborted) return amend({ state: "stopped" });
    const state = error instanceof Refused ? "refused" : "failed";
    amend({ state, error: (error as Error).message, shows: fallback });
  }
}
