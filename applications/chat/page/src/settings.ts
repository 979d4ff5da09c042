import * as format1 from "./format1";
import { BASE, type Config } from "./server";
import { get, put } from "./storage";

/** null leaves the choice to the server. */
export interface Settings {
  model: string;
  compare: boolean;
  temperature: number | null;
  topP: number | null;
  topK: number | null;
  maxTokens: number | null;
  seed: number | null;
  system: string;
  theme: "system" | "light" | "dark";
  key: string;
}

export const SAMPLING = { temperature: null, topP: null, topK: null, maxTokens: null, seed: null };
const DEFAULTS: Settings = {
  ...SAMPLING,
  model: "",
  compare: true,
  system: "",
  theme: "system",
  key: "",
};

export function storedSettings(): Settings {
  const older = Object.entries({ ...DEFAULTS, ...format1.settings() });
  const entries = older.map(([name, value]) => {
    const stored = get(`setting.${name}`);
    return [name, stored === undefined ? value : stored];
  });
  return Object.fromEntries(entries);
}

export function change(some: Partial<Settings>) {
  for (const [name, value] of Object.entries(some)) put(`setting.${name}`, value);
}

/** The settings that hold on this server, which may not be the one that they were chosen on. */
export function applied(settings: Settings, config?: Config): Settings {
  const models = config?.models ?? [settings.model];
  const model = models.includes(settings.model) ? settings.model : models[0];
  const { maxTokens } = settings;
  return {
    ...settings,
    model,
    compare: settings.compare && models.includes(BASE) && model !== BASE,
    maxTokens: maxTokens ? Math.min(maxTokens, mostTokens(config)) : null,
  };
}

/** The prompt takes at least one token of the context. */
export function mostTokens(config?: Config): number {
  return (config?.limits.context ?? Infinity) - 1;
}
