import type { Config } from "./server";
import { type Change, SAMPLING, type Settings } from "./settings";

interface Props {
  settings: Settings;
  change: Change;
  config: Config;
}

export function SettingsForm({ settings, change, config }: Props) {
  const slider = (label: string, name: "temperature" | "topP", max: number) => (
    <label>
      {label}
      <span aria-hidden>{settings[name].toFixed(2)}</span>
      <input
        type="range"
        min={0}
        max={max}
        step={0.05}
        value={settings[name]}
        onChange={(event) => change({ [name]: event.target.valueAsNumber })}
      />
    </label>
  );
  const count = (label: string, name: "topK" | "maxTokens" | "seed", unset: string) => (
    <label>
      {label}
      <input
        inputMode="numeric"
        maxLength={9}
        placeholder={unset}
        value={settings[name] ?? ""}
        onChange={({ target: { value } }) =>
          /^\d*$/.test(value) && change({ [name]: value ? Number(value) : null })
        }
      />
    </label>
  );
  return (
    <section className="settings" aria-label="Settings">
      <h2>
        Sampling
        <button onClick={() => change(SAMPLING)}>Reset</button>
      </h2>
      {slider("Temperature", "temperature", 2)}
      {slider("Top p", "topP", 1)}
      {count("Top k", "topK", "all")}
      {count("Max tokens", "maxTokens", String(config.max_new_tokens))}
      {count("Seed", "seed", "random")}
      <label>
        System prompt
        <textarea
          rows={3}
          placeholder={config.system_prompt || "The model's own"}
          value={settings.system}
          onChange={(event) => change({ system: event.target.value })}
        />
      </label>
      <label>
        Theme
        <select
          value={settings.theme}
          onChange={(event) => change({ theme: event.target.value as Settings["theme"] })}
        >
          <option value="system">System</option>
          <option value="light">Light</option>
          <option value="dark">Dark</option>
        </select>
      </label>
    </section>
  );
}
