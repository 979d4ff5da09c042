import { useEffect, useState } from "react";
import { Button } from "./Button";
import { ChatList } from "./ChatList";
import { chats, newId } from "./chats";
import { Composer } from "./Composer";
import { Fleet } from "./Fleet";
import { KeyForm } from "./KeyForm";
import { ModelPicker } from "./ModelPicker";
import { retry, send, stop } from "./requests";
import { type Status, useServer } from "./server";
import { applied, change, storedSettings } from "./settings";
import { SettingsForm } from "./SettingsForm";
import { useStorage } from "./storage";
import { Thread } from "./Thread";

const TROUBLES: Partial<Record<Status, string>> = {
  loading: "The nodes are loading their layers. Messages wait until they are ready.",
  unreachable: "The server cannot be reached.",
};
const NOT_SAVED = "This browser cannot keep the conversation. Delete older ones to make room.";

/** The address names the conversation, so that reloading and going back work. */
function addressedChat(): string {
  if (!location.hash) history.replaceState(null, "", `#${newId()}`);
  return location.hash.slice(1);
}

export function App() {
  const { isSaved } = useStorage();
  const stored = storedSettings();
  const { config, status } = useServer(stored.key);
  const settings = applied(stored, config);
  const [id, setId] = useState(addressedChat);
  // A narrow screen shows a side panel only when it is opened.
  const [drawer, setDrawer] = useState<"chats" | "settings">();

  const list = chats();
  const chat = list.find((chat) => chat.id === id) ?? { id, turns: [], draft: "" };
  const troubles = [TROUBLES[status], !isSaved && NOT_SAVED].filter(Boolean).join(" ");
  const startAnew = () => (location.hash = newId());
  const closeDrawer = () => setDrawer(undefined);

  useEffect(() => void (document.documentElement.dataset.theme = settings.theme), [settings.theme]);
  useEffect(() => {
    const onHashChange = () => setId(addressedChat());
    function onKeyDown(event: KeyboardEvent) {
      const isChord = (event.ctrlKey || event.metaKey) && event.shiftKey;
      if (event.key === "Escape" && drawer) closeDrawer();
      else if (event.key === "Escape" && !event.isComposing) stop(chat);
      else if (isChord && event.key.toLowerCase() === "o") startAnew();
      else return;
      event.preventDefault();
    }
    addEventListener("hashchange", onHashChange);
    addEventListener("keydown", onKeyDown);
    return () => {
      removeEventListener("hashchange", onHashChange);
      removeEventListener("keydown", onKeyDown);
    };
  });

  if (status === "locked") return <KeyForm tried={settings.key} onKey={(key) => change({ key })} />;
  const toggle = (name: "chats" | "settings") => ({
    className: `opens-${name}`,
    "aria-expanded": drawer === name,
    onClick: () => setDrawer(drawer === name ? undefined : name),
  });
  return (
    <div className="app" data-drawer={drawer}>
      <header>
        <Button icon="chats" label="Conversations" {...toggle("chats")} />
        <span className={`status ${status}`} role="img" aria-label={status} title={status} />
        <ModelPicker config={config} settings={settings} />
        <Button icon="settings" label="Fleet and settings" {...toggle("settings")} />
      </header>
      <nav aria-label="Conversations" onClick={closeDrawer}>
        <Button icon="new" label="New chat" className="new" onClick={startAnew}>
          New chat
        </Button>
        <ChatList chats={list} current={id} />
      </nav>
      <main onClick={closeDrawer}>
        {troubles && <p role="status">{troubles}</p>}
        {chat.turns.length ? (
          <Thread key={id} chat={chat} onRetry={(card) => retry(chat, card, settings)} />
        ) : (
          <div className="welcome">
            <h2>{settings.compare ? "See what the training changed" : "Ask the fleet"}</h2>
            <p className="hint keys">
              <kbd>Enter</kbd> sends · <kbd>Shift Enter</kbd> breaks the line · <kbd>Esc</kbd> stops
            </p>
          </div>
        )}
        <Composer chat={chat} onSend={(prompt) => send(chat, prompt, settings)} />
      </main>
      <aside>
        {config && <Fleet config={config} />}
        {config && <SettingsForm settings={settings} config={config} />}
      </aside>
    </div>
  );
}
