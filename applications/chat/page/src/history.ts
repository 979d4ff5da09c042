// What a model is sent of a conversation: every prompt, and the replies that its column shows.

import type { Column, Reply, Turn } from "./chats";
import { BASE, type Message } from "./server";

/** Many templates insist that roles alternate, so a prompt that has no reply joins the next. */
export function history(turns: Turn[], prompt: string, column: Column): Message[] {
  const messages: Message[] = [];
  function addPrompt(content: string) {
    const last = messages.at(-1);
    if (last?.role === "user") last.content += `\n\n${content}`;
    else messages.push({ role: "user", content });
  }
  for (const [i, turn] of turns.entries()) {
    if (isLeftOut(turns, i) || endsRefused(turns.slice(i), column)) continue;
    const reply = replyIn(turn, column);
    addPrompt(turn.prompt.text);
    if (reply?.text) {
      const reasoning_content = reply.reasoning || undefined;
      messages.push({ role: "assistant", content: reply.text, reasoning_content });
    }
  }
  addPrompt(prompt);
  return messages;
}

export function countUnseen(turns: Turn[], column: Column): number {
  const isAnswered = (turn: Turn) => turn.cards.some((card) => card.shown.text);
  return turns.filter((turn) => isAnswered(turn) && !replyIn(turn, column)).length;
}

/** A refused prompt, and any that was joined to it, would have all later ones refused too. */
export function isLeftOut(turns: Turn[], i: number): boolean {
  const columns = turns[i].cards.map((card) => card.shown.column);
  return columns.length > 0 && columns.every((column) => endsRefused(turns.slice(i), column));
}

function endsRefused(turns: Turn[], column: Column): boolean {
  for (const turn of turns) {
    const reply = replyIn(turn, column);
    if (reply?.state === "refused") return true;
    if (reply?.text) break;
  }
  return false;
}

/** The base column never takes a trained model's reply for its own. */
function replyIn({ cards }: Turn, column: Column): Reply | undefined {
  const isOwn = (reply: Reply) =>
    reply.column === column || (column === "base" && reply.model === BASE);
  return cards.map((card) => card.shown).find(isOwn);
}
