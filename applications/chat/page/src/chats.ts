// The conversations, put together from the stored prompts, replies and drafts.

import * as format1 from "./format1";
import type { Figures } from "./server";
import { all, put } from "./storage";

/** Every turn has the chosen model's reply, and a comparison has the base model's beside it. */
export type Column = "base" | "chosen";

export interface Prompt {
  id: string;
  chat: string;
  at: number;
  text: string;
}

export interface Reply {
  id: string;
  prompt: string;
  at: number;
  column: Column;
  model?: string;
  checkpoint?: string;
  reasoning: string;
  text: string;
  /** "refused": the fault lies with what was sent, which is most often too long. */
  state: "writing" | "done" | "stopped" | "failed" | "refused";
  error?: string;
  figures?: Figures;
  /** How many earlier turns had a reply only from another model. */
  unseen?: number;
  /** The earlier try that is shown in its place. */
  shows?: string;
}

/** The tries of one column at one prompt, oldest first. A retry adds one, and replaces none. */
export interface Card {
  tries: Reply[];
  latest: Reply;
  shown: Reply;
}

export interface Turn {
  prompt: Prompt;
  cards: Card[];
}

export interface Chat {
  id: string;
  turns: Turn[];
  draft: string;
}

interface Draft {
  chat: string;
  at: number;
  text: string;
}

/** The newest first. A chat that has only a draft is among them. */
export function chats(): Chat[] {
  const byChat = Map.groupBy(prompts(), (prompt) => prompt.chat);
  const byPrompt = Map.groupBy(replies(), (reply) => reply.prompt);
  const drafts = new Map(all<Draft>("draft.").map((draft) => [draft.chat, draft]));
  const at = (id: string) => (byChat.get(id)?.at(-1) ?? drafts.get(id)!).at;
  const ids = [...new Set([...byChat.keys(), ...drafts.keys()])].sort((a, b) => at(b) - at(a));
  const turn = (prompt: Prompt) => ({ prompt, cards: cards(byPrompt.get(prompt.id) ?? []) });
  return ids.map((id) => ({
    id,
    turns: (byChat.get(id) ?? []).map(turn),
    draft: drafts.get(id)?.text ?? "",
  }));
}

export function prompts(): Prompt[] {
  return oldestFirst([...format1.prompts(), ...all<Prompt>("prompt.")]);
}

export function hasWords(reply: Reply): boolean {
  return !!(reply.text || reply.reasoning);
}

export function addPrompt({ id, turns }: Chat, text: string): Prompt {
  const prompt = { ...after(turns.at(-1)?.prompt), chat: id, text };
  put(`prompt.${prompt.id}`, prompt);
  return prompt;
}

export function saveReply(reply: Reply) {
  put(`reply.${reply.id}`, reply);
}

export function removeReply(reply: Reply) {
  put(`reply.${reply.id}`);
}

export function saveDraft(chat: string, text: string) {
  put(`draft.${chat}`, text ? { chat, at: Date.now(), text } : undefined);
}

export function remove({ id, turns }: Chat) {
  format1.remove(id);
  for (const { prompt, cards } of turns) {
    put(`prompt.${prompt.id}`);
    cards.flatMap((card) => card.tries).forEach(removeReply);
  }
  saveDraft(id, "");
}

/** A new id, and a time that sorts after `last` even if the clock has been set back. */
export function after(last?: { at: number }): { id: string; at: number } {
  return { id: newId(), at: Math.max(Date.now(), (last?.at ?? 0) + 1) };
}

/** Not randomUUID, which a page lacks that comes over plain HTTP from another machine. */
export function newId(): string {
  return crypto.getRandomValues(new Uint32Array(2)).join("-");
}

function replies(): Reply[] {
  return oldestFirst([...format1.replies(), ...all<Reply>("reply.")]);
}

function cards(replies: Reply[]): Card[] {
  return ["base", "chosen"].flatMap((column) => {
    const tries = replies.filter((reply) => reply.column === column);
    const latest = tries.at(-1);
    if (!latest) return [];
    return [{ tries, latest, shown: tries.find(({ id }) => id === latest.shows) ?? latest }];
  });
}

function oldestFirst<T extends { id: string; at: number }>(list: T[]): T[] {
  return list.sort((a, b) => a.at - b.at || a.id.localeCompare(b.id));
}
