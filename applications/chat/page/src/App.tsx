import { useEffect, useState } from "react";
import { Button } from "./Button";
import { ChatList } from "./ChatList";
import { ask, isWriting, newId, type Side, stop, useChats } from "./chats";
import { Composer } from "./Composer";
import { Fleet } from "./Fleet";
import { KeyForm } from "./KeyForm";
import { type Status, useServer } from "./server";
import { useSettings } from "./settings";
import { SettingsForm } from "./SettingsForm";
import { Thread } from "./Thread";

const TROUBLES: Partial<Record<Status, string>> = {
  loading: "The nodes are loading their layers. Messages wait until they are ready.",
  unreachable: "The server cannot be reached.",
};
const NOT_KEPT = "This browser cannot keep the conversation. Delete older ones to make room.";

export function App() {
  const [settings, change] = useSettings();
  const { config, status } = useServer(settings.key);
  const { chats, isKept } = useChats();
  // The address names the conversation, so that reloading and going back work.
  const [id, setId] = useState(() => location.hash.slice(1) || newId());
  // A narrow screen shows a side panel only when it is opened.
  const [drawer, setDrawer] = useState<"chats" | "settings">();

  const chat = chats.find((chat) => chat.id === id);
  const turns = chat?.turns ?? [];
  const hasAdapter = (config?.models.length ?? 0) > 1;
  const sides: Side[] = hasAdapter && settings.compare ? ["base", "trained"] : ["trained"];
  const trouble = TROUBLES[status] ?? (isKept ? undefined : NOT_KEPT);
  const startAnew = () => (location.hash = newId());
  const closeDrawer = () => setDrawer(undefined);

  function send(prompt: string) {
    history.replaceState(null, "", `#${id}`);
    ask(id, turns, prompt, sides, settings);
  }

  useEffect(() => {
    const onHashChange = () => setId(location.hash.slice(1) || newId());
    function onKeyDown(event: KeyboardEvent) {
      const isChord = (event.ctrlKey || event.metaKey) && event.shiftKey;
      if (event.key === "Escape" && drawer) closeDrawer();
      else if (event.key === "Escape" && !event.isComposing) stop(id);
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
  }, [id, drawer]);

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
        <h1 title={config?.model_name}>{config?.model_name ?? "mlxcluster"}</h1>
        {hasAdapter && (
          <label>
            <input
              type="checkbox"
              checked={settings.compare}
              onChange={(event) => change({ compare: event.target.checked })}
            />
            Compare with base
          </label>
        )}
        <Button icon="settings" label="Fleet and settings" {...toggle("settings")} />
      </header>
      <nav aria-label="Conversations" onClick={closeDrawer}>
        <Button icon="new" label="New chat" className="new" onClick={startAnew}>
          New chat
        </Button>
        <ChatList chats={chats} current={id} />
      </nav>
      <main onClick={closeDrawer}>
        {trouble && <p role="status">{trouble}</p>}
        {chat ? (
          <Thread
            key={id}
            chat={chat}
            onRetry={() => ask(id, turns.slice(0, -1), turns.at(-1)!.prompt, sides, settings)}
          />
        ) : (
          <div className="welcome">
            <h2>{sides.length > 1 ? "See what the training changed" : "Ask the fleet"}</h2>
            <p className="hint keys">
              <kbd>Enter</kbd> sends · <kbd>Shift Enter</kbd> breaks the line · <kbd>Esc</kbd> stops
            </p>
          </div>
        )}
        <Composer
          chatId={id}
          lastPrompt={turns.at(-1)?.prompt}
          isWriting={isWriting(chat)}
          onSend={send}
          onStop={() => stop(id)}
        />
      </main>
      <aside>
        {config && <Fleet config={config} />}
        {config && <SettingsForm settings={settings} change={change} config={config} />}
      </aside>
    </div>
  );
}
