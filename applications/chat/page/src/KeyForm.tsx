import { useState } from "react";

export function KeyForm({ tried, onKey }: { tried: string; onKey: (key: string) => void }) {
  const [key, setKey] = useState("");
  return (
    <form
      className="welcome"
      onSubmit={(event) => {
        event.preventDefault();
        onKey(key.trim());
      }}
    >
      <h2>This server needs its key</h2>
      <input
        type="password"
        aria-label="API key"
        placeholder="API key"
        pattern="\s*[!-~]+\s*"
        required
        autoFocus
        value={key}
        onChange={(event) => setKey(event.target.value)}
      />
      <button>Unlock</button>
      {tried && <p role="alert">That key was not accepted.</p>}
    </form>
  );
}
