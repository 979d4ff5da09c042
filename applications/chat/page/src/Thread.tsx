import { type ReactNode, useLayoutEffect, useRef } from "react";
import { Button, Copy } from "./Button";
import { type Answer, type Chat, isWriting } from "./chats";
import { Markdown } from "./Markdown";

const NEAR_THE_END_PX = 48;

export function Thread({ chat, onRetry }: { chat: Chat; onRetry: () => void }) {
  const scroller = useRef<HTMLDivElement>(null);
  const follows = useRef(true); // Until the reader scrolls up.
  useLayoutEffect(() => void (follows.current = true), [chat.at]);
  useLayoutEffect(() => {
    if (follows.current) scroller.current!.scrollTop = scroller.current!.scrollHeight;
  }, [chat]);
  function onScroll() {
    const { scrollHeight, scrollTop, clientHeight } = scroller.current!;
    follows.current = scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX;
  }

  const isWide = chat.turns.some((turn) => turn.answers.length > 1);
  const retry = !isWriting(chat) && <Button icon="retry" label="Retry" onClick={onRetry} />;
  return (
    <div className="scroller" ref={scroller} onScroll={onScroll}>
      <div className={isWide ? "thread wide" : "thread"} role="log" aria-busy={isWriting(chat)}>
        {chat.turns.map(({ prompt, answers }, i) => (
          <section key={i}>
            <p className="prompt" dir="auto">
              {prompt}
            </p>
            <div className={answers.length > 1 ? "pair" : undefined}>
              {answers.map((answer) => (
                <Reply key={answer.side} answer={answer} isNamed={answers.length > 1}>
                  {i === chat.turns.length - 1 && retry}
                </Reply>
              ))}
            </div>
          </section>
        ))}
      </div>
    </div>
  );
}

function Reply(props: { answer: Answer; isNamed: boolean; children: ReactNode }) {
  const { side, text, state, error } = props.answer;
  return (
    <article className={state}>
      {props.isNamed && <header>{side === "base" ? "Base" : "Trained"}</header>}
      <Markdown text={text} />
      {error && <p role="alert">{error}</p>}
      <footer>
        {text && state !== "writing" && <Copy text={text} label="Copy reply" />}
        {props.children}
        <span>{caption(props.answer)}</span>
      </footer>
    </article>
  );
}

function caption({ state, figures }: Answer): string {
  if (!figures) return state === "stopped" ? "Stopped" : "";
  const parts = [
    `${figures.tokens_per_second.toFixed(1)} tokens/s`,
    `${figures.num_tokens} token${figures.num_tokens === 1 ? "" : "s"}`,
    `first in ${(figures.time_to_first_token_ms / 1000).toFixed(2)} s`,
    ...(figures.finish_reason === "length" ? ["cut off at the limit"] : []),
  ];
  return parts.map((part) => part.replaceAll(" ", "\xa0")).join(" · ");
}
