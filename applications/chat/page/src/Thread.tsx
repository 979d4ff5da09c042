import { useLayoutEffect, useRef } from "react";
import type { Card, Chat } from "./chats";
import { isLeftOut } from "./history";
import { ReplyCard } from "./ReplyCard";
import { isBusy } from "./requests";

const NEAR_THE_END_PX = 48;

export function Thread({ chat, onRetry }: { chat: Chat; onRetry: (card: Card) => void }) {
  const scroller = useRef<HTMLDivElement>(null);
  const follows = useRef(true); // Until the reader scrolls up.
  const last = chat.turns.at(-1)!;
  const progress = last.cards
    .map(({ latest }) => [latest.state, latest.reasoning.length, latest.text.length])
    .join();
  useLayoutEffect(() => void (follows.current = true), [last.prompt.id]);
  useLayoutEffect(() => {
    if (follows.current) scroller.current!.scrollTop = scroller.current!.scrollHeight;
  }, [last.prompt.id, progress]);
  function onScroll() {
    const { scrollHeight, scrollTop, clientHeight } = scroller.current!;
    follows.current = scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX;
  }

  const isWide = chat.turns.some((turn) => turn.cards.length > 1);
  return (
    <div className="scroller" ref={scroller} onScroll={onScroll}>
      <div className={isWide ? "thread wide" : "thread"} role="log" aria-busy={isBusy(chat)}>
        {chat.turns.map((turn, i) => (
          <section key={turn.prompt.id}>
            <p className={isLeftOut(chat.turns, i) ? "prompt left-out" : "prompt"} dir="auto">
              {turn.prompt.text}
            </p>
            <div className={turn.cards.length > 1 ? "pair" : undefined}>
              {turn.cards.map((card) => (
                <ReplyCard
                  key={card.latest.column}
                  card={card}
                  isCompared={turn.cards.length > 1}
                  onRetry={turn === last ? () => onRetry(card) : undefined}
                />
              ))}
            </div>
          </section>
        ))}
      </div>
    </div>
  );
}
