import { useState } from "react";
import { Button, Copy } from "./Button";
import { type Card, hasWords, type Reply, saveReply } from "./chats";
import { Markdown } from "./Markdown";
import { isWriting } from "./requests";
import { BASE } from "./server";

interface Props {
  card: Card;
  isCompared: boolean;
  onRetry?: () => void;
}

export function ReplyCard({ card, isCompared, onRetry }: Props) {
  const [isRaw, setRaw] = useState(false);
  const { latest, shown } = card;
  const isLive = isWriting(card);
  const view = (text: string) =>
    isRaw ? (
      <pre className="raw" dir="auto">
        {text}
      </pre>
    ) : (
      <Markdown text={text} />
    );
  return (
    <article className={isLive ? "live" : shown.state}>
      {isCompared && (
        <header>{shown.column === "base" || shown.model === BASE ? "Base" : "Trained"}</header>
      )}
      {shown.reasoning && (
        <details>
          <summary>{isLive && !shown.text ? "Reasoning…" : "Reasoning"}</summary>
          {view(shown.reasoning)}
        </details>
      )}
      {view(shown.text)}
      {latest.error && <p role="alert">{latest.error}</p>}
      {shown.state === "refused" && (
        <p className="hint">Later messages are sent without this one.</p>
      )}
      <footer>
        {!isLive && <Tries card={card} />}
        {!isLive && shown.text && <Copy text={shown.text} label="Copy reply" />}
        {!isLive && hasWords(shown) && (
          <Button icon="raw" label="Raw text" aria-pressed={isRaw} onClick={() => setRaw(!isRaw)} />
        )}
        {!isLive && onRetry && <Button icon="retry" label="Retry" onClick={onRetry} />}
        <span>{!isLive && caption(shown)}</span>
      </footer>
      {hasWords(shown) && shown.model && <p className="hint">{origin(shown)}</p>}
    </article>
  );
}

function Tries({ card: { tries, latest, shown } }: { card: Card }) {
  const listed = tries.filter((reply) => hasWords(reply) || reply === shown);
  if (listed.length < 2) return null;
  const i = listed.indexOf(shown);
  const step = (to?: Reply) => ({
    disabled: !to,
    onClick: () => saveReply({ ...latest, shows: to!.id }),
  });
  return (
    <div className="tries">
      <Button icon="earlier" label="Earlier reply" {...step(listed[i - 1])} />
      {i + 1}/{listed.length}
      <Button icon="later" label="Later reply" {...step(listed[i + 1])} />
    </div>
  );
}

function origin({ model, checkpoint, unseen }: Reply): string {
  const without = unseen && `did not see ${count(unseen, "reply", "replies")} of another model`;
  return [model, checkpoint, without].filter(Boolean).join(" · ");
}

function caption({ state, figures }: Reply): string {
  if (state === "writing") return "Unfinished"; // By another tab, which may have been closed.
  if (!figures) return state === "stopped" ? "Stopped" : "";
  const parts = [
    `${figures.tokens_per_second.toFixed(1)} tokens/s`,
    count(figures.num_tokens, "token", "tokens"),
    `first in ${(figures.time_to_first_token_ms / 1000).toFixed(2)} s`,
    ...(figures.finish_reason === "length" ? ["cut off at the limit"] : []),
  ];
  return parts.map((part) => part.replaceAll(" ", "\xa0")).join(" · ");
}

function count(number: number, one: string, many: string): string {
  return `${number} ${number === 1 ? one : many}`;
}
