import { BASE, type Config } from "./server";
import { change, mostTokens, SAMPLING, type Settings } from "./settings";

export function SettingsForm({ settings, config }: { settings: Settings; config: Config }) {
  const usualSystem = [config.models[0], BASE].includes(settings.model) && config.system_prompt;
  const slider = (label: string, name: "temperature" | "topP", usual: number, max: number) => (
    <label>
      {label}
      <span aria-hidden>
        {settings[name] === null && "default "}
        {(settings[name] ?? usual).toFixed(2)}
      </span>
      <input
        type="range"
        min={0}
        max={max}
        step={0.05}
        value={settings[name] ?? usual}
        onChange={(event) => change({ [name]: event.target.valueAsNumber })}
      />
    </label>
  );
  const count = (label: string, name: "topK" | "maxTokens" | "seed", unset: string, least = 0) => (
    <label>
      {label}
      <input
        inputMode="numeric"
        maxLength={9}
        placeholder={unset}
        value={settings[name] ?? ""}
        onChange={({ target: { value } }) =>
          /^\d*$/.test(value) && change({ [name]: value ? Math.max(least, Number(value)) : null })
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
      {slider("Temperature", "temperature", config.temperature, 2)}
      {slider("Top p", "topP", config.top_p, 1)}
      {count("Top k", "topK", String(config.top_k || "all"))}
      {count(
        "Max tokens",
        "maxTokens",
        String(Math.min(config.max_new_tokens, mostTokens(config))),
        1,
      )}
      <p className="hint">1 to {mostTokens(config)}, as far as the context allows</p>
      {count("Seed", "seed", "random")}
      <label>
        System prompt
        <textarea
          rows={3}
          dir="auto"
          placeholder={usualSystem || "The model's own"}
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
