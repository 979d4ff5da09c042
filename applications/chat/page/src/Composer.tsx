import { type KeyboardEvent, useEffect, useLayoutEffect, useRef, useState } from "react";
import { Button } from "./Button";

interface Props {
  chatId: string;
  lastPrompt?: string;
  isWriting: boolean;
  onSend: (prompt: string) => void;
  onStop: () => void;
}

export function Composer({ chatId, lastPrompt, isWriting, onSend, onStop }: Props) {
  const [text, setText] = useState("");
  const box = useRef<HTMLTextAreaElement>(null);
  // A touch keyboard has no Shift+Enter, and would cover half the screen unasked.
  const isTouch = matchMedia("(pointer: coarse)").matches;
  useEffect(() => {
    if (!isTouch) box.current!.focus();
  }, [chatId, isTouch]);
  useLayoutEffect(() => {
    box.current!.style.height = "auto";
    box.current!.style.height = `${box.current!.scrollHeight}px`;
  }, [text]);

  function send() {
    if (isWriting || !text.trim()) return;
    onSend(text);
    setText("");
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
      {isWriting ? (
        <Button icon="stop" label="Stop" onClick={onStop} />
      ) : (
        <Button icon="send" label="Send" onClick={send} disabled={!text.trim()} />
      )}
    </div>
  );
}
