// The conversations, and the requests that write them. They live outside React, so a reply goes
// on while another conversation is shown. Each is stored under its own name, so two tabs never
// overwrite each other's.

import { useSyncExternalStore } from "react";
import { type Figures, streamChat } from "./server";
import type { Settings } from "./settings";
import { load, names, save } from "./storage";

/** "base" is the model without its adapter. */
export type Side = "base" | "trained";

export interface Answer {
  side: Side;
  text: string;
  state: "writing" | "done" | "stopped" | "failed";
  error?: string;
  figures?: Figures;
}

export interface Turn {
  prompt: string;
  answers: Answer[];
}

export interface Chat {
  id: string;
  at: number;
  turns: Turn[];
}

const NAME = "chat.";
const requests = new Map<string, AbortController>();
const listeners = new Set<() => void>();
let state = { chats: stored(), isKept: true };

addEventListener("storage", () => {
  const ours = state.chats.filter((chat) => requests.has(chat.id));
  publish([...ours, ...stored().filter((chat) => !requests.has(chat.id))]);
});
addEventListener("pagehide", () => requests.forEach((_, id) => keep(id)));

/** The newest first. */
export function useChats() {
  return useSyncExternalStore(subscribe, () => state);
}

/** Not randomUUID, which a page lacks that comes over plain HTTP from another machine. */
export function newId(): string {
  return crypto.getRandomValues(new Uint32Array(2)).join("-");
}

export function isWriting(chat?: Chat): boolean {
  return !!chat?.turns.at(-1)?.answers.some((answer) => answer.state === "writing");
}

/** Answer `prompt` after the turns `before`, which replace those that the chat has. */
export async function ask(
  id: string,
  before: Turn[],
  prompt: string,
  sides: Side[],
  settings: Settings,
) {
  const answers = sides.map((side): Answer => ({ side, text: "", state: "writing" }));
  const chat = { id, at: Date.now(), turns: [...before, { prompt, answers }] };
  const request = new AbortController();
  requests.set(id, request);
  publish([chat, ...state.chats.filter((other) => other.id !== id)]);
  keep(id);
  const sampling = {
    temperature: settings.temperature,
    top_p: settings.topP,
    top_k: settings.topK,
    max_tokens: settings.maxTokens,
    // Both sides draw the same noise, so they differ only where the training made them.
    seed: settings.seed ?? Math.floor(Math.random() * 2 ** 31),
  };

  async function write(side: Side) {
    const body = { ...sampling, model: side, messages: messages(chat, side, settings.system) };
    const amend = (how: (old: Answer) => Partial<Answer>) => amendAnswer(id, side, how);
    try {
      const figures = await streamChat(body, settings.key, request.signal, (text) =>
        amend((old) => ({ text: old.text + text })),
      );
      amend(() => ({ state: "done", figures }));
    } catch (error) {
      const failure = { state: "failed", error: (error as Error).message } as const;
      amend(() => (request.signal.aborted ? { state: "stopped" } : failure));
    }
  }

  await Promise.all(sides.map(write));
  requests.delete(id);
  keep(id);
}

export function stop(id: string) {
  requests.get(id)?.abort();
}

export function remove(id: string) {
  stop(id);
  publish(state.chats.filter((chat) => chat.id !== id));
  keep(id);
}

/** Each side goes on from its own answers. A turn that got none is left out. */
function messages(chat: Chat, side: Side, system: string) {
  const earlier = chat.turns.slice(0, -1).flatMap(({ prompt, answers }) => {
    const { text } = answers.find((answer) => answer.side === side) ?? answers[0];
    return text ? [message("user", prompt), message("assistant", text)] : [];
  });
  const opening = system.trim() ? [message("system", system)] : [];
  return [...opening, ...earlier, message("user", chat.turns.at(-1)!.prompt)];
}

function message(role: string, content: string) {
  return { role, content };
}

function amendAnswer(id: string, side: Side, how: (old: Answer) => Partial<Answer>) {
  const amend = (old: Answer) => (old.side === side ? { ...old, ...how(old) } : old);
  publish(state.chats.map((chat) => (chat.id === id ? withLastAnswers(chat, amend) : chat)));
}

function withLastAnswers(chat: Chat, change: (old: Answer) => Answer): Chat {
  const last = chat.turns.at(-1)!;
  return { ...chat, turns: chat.turns.with(-1, { ...last, answers: last.answers.map(change) }) };
}

function stored(): Chat[] {
  const cutShort = (old: Answer): Answer =>
    old.state === "writing" ? { ...old, state: "stopped" } : old;
  const chats = names().flatMap((name) => {
    const chat = name.startsWith(NAME) ? load<Chat>(name) : undefined;
    return chat?.turns?.length ? [withLastAnswers(chat, cutShort)] : [];
  });
  return chats.sort((a, b) => b.at - a.at);
}

function keep(id: string) {
  const chat = state.chats.find((chat) => chat.id === id);
  publish(state.chats, save(NAME + id, chat));
}

function publish(chats: Chat[], isKept = state.isKept) {
  state = { chats, isKept };
  listeners.forEach((listener) => listener());
}

function subscribe(listener: () => void) {
  listeners.add(listener);
  return () => void listeners.delete(listener);
}
