import { BASE, type Config } from "./server";
import { change, type Settings } from "./settings";

export function ModelPicker({ config, settings }: { config?: Config; settings: Settings }) {
  const models = config?.models ?? [];
  if (models.length < 2) return <h1 title={settings.model}>{settings.model || "mlxcluster"}</h1>;
  return (
    <>
      <h1>
        <select
          aria-label="Model"
          value={settings.model}
          onChange={(event) => change({ model: event.target.value })}
        >
          {models.map((name) => (
            <option key={name} value={name}>
              {name}
            </option>
          ))}
        </select>
      </h1>
      {models.includes(BASE) && settings.model !== BASE && (
        <label>
          <input
            type="checkbox"
            aria-label="Compare with base"
            checked={settings.compare}
            onChange={(event) => change({ compare: event.target.checked })}
          />
          <span>
            Compare<span className="wide-only"> with base</span>
          </span>
        </label>
      )}
    </>
  );
}
