import { type KeyboardEvent, useEffect, useLayoutEffect, useRef } from "react";
import { Button } from "./Button";
import { type Chat, saveDraft } from "./chats";
import { isBusy, stop } from "./requests";

export function Composer({ chat, onSend }: { chat: Chat; onSend: (prompt: string) => void }) {
  const text = chat.draft;
  const setText = (text: string) => saveDraft(chat.id, text);
  const lastPrompt = chat.turns.at(-1)?.prompt.text;
  const canSend = !isBusy(chat) && !!text.trim();
  const box = useRef<HTMLTextAreaElement>(null);
  // A touch keyboard has no Shift+Enter, and would cover half the screen unasked.
  const isTouch = matchMedia("(pointer: coarse)").matches;
  useEffect(() => {
    if (!isTouch) box.current!.focus();
  }, [chat.id, isTouch]);
  useLayoutEffect(() => {
    box.current!.style.height = "auto";
    box.current!.style.height = `${box.current!.scrollHeight}px`;
  }, [text]);

  function send() {
    if (!canSend) return;
    setText("");
    onSend(text);
    if (!isTouch) box.current!.focus();
  }

  function onKeyDown(event: KeyboardEvent) {
    // Safari reports the Enter that ends a composition only by that code.
    if (event.nativeEvent.isComposing || event.keyCode === 229) return;
    if (event.key === "Enter" && !event.shiftKey && !isTouch) send();
    else if (event.key === "ArrowUp" && !text && lastPrompt) setText(lastPrompt);
    else return;
    event.preventDefault();
  }

  return (
    <div className="composer">
      <textarea
        ref={box}
        rows={1}
        dir="auto"
        aria-label="Message"
        placeholder="Message"
        value={text}
        onChange={(event) => setText(event.target.value)}
        onKeyDown={onKeyDown}
      />
      {/* Stop has a place of its own, or a double click on Send would hit it. */}
      {isBusy(chat) && <Button icon="stop" label="Stop" onClick={() => stop(chat)} />}
      <Button icon="send" label="Send" onClick={send} disabled={!canSend} />
    </div>
  );
}
