// Format 1 has one item for each chat, and one for all settings. They are read where they lie,
// since a full storage has no room to convert them. What is added to such a chat is in format 2.

import type { Prompt, Reply } from "./chats";
import type { Settings } from "./settings";
import { all, get, put } from "./storage";

interface Chat {
  id: string;
  at: number;
  turns: { prompt: string; answers: Answer[] }[];
}

type Answer = Pick<Reply, "text" | "state" | "error" | "figures"> & { side: "base" | "trained" };

const TOO_LONG = /^The (context holds|body is over)/;

export function prompts(): Prompt[] {
  return turns().map(({ id, chat, at, prompt }) => ({ id, chat, at, text: prompt }));
}

export function replies(): Reply[] {
  return turns().flatMap(({ id, at, answers }) =>
    answers.map(({ side, ...answer }) => ({
      ...answer,
      id: `${id}.${side}`,
      prompt: id,
      at,
      column: side === "base" ? "base" : "chosen",
      reasoning: "",
      state: TOO_LONG.test(answer.error ?? "") ? "refused" : answer.state,
    })),
  );
}

/** A temperature of 0.7 and a top p of 1 were stored for whoever had chosen none. */
export function settings(): Partial<Settings> {
  const stored = { ...get<Partial<Settings>>("settings") };
  if (stored.temperature === 0.7) delete stored.temperature;
  if (stored.topP === 1) delete stored.topP;
  return stored;
}

export function remove(chat: string) {
  put(`chat.${chat}`);
}

function turns() {
  return all<Chat>("chat.").flatMap(({ id, at, turns = [] }) =>
    turns.map((turn, i) => ({ ...turn, id: `${id}.${i}`, chat: id, at: at + i })),
  );
}
