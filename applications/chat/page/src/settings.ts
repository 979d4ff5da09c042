import { useEffect, useState } from "react";
import { load, save } from "./storage";

export interface Settings {
  temperature: number;
  topP: number;
  topK: number | null;
  maxTokens: number | null;
  seed: number | null;
  system: string;
  compare: boolean;
  theme: "system" | "light" | "dark";
  key: string;
}

export type Change = (some: Partial<Settings>) => void;

export const SAMPLING = { temperature: 0.7, topP: 1, topK: null, maxTokens: null, seed: null };
const DEFAULTS: Settings = { ...SAMPLING, system: "", compare: true, theme: "system", key: "" };

export function useSettings(): [Settings, Change] {
  const [settings, set] = useState(() => ({ ...DEFAULTS, ...load<Settings>("settings") }));
  useEffect(() => {
    save("settings", settings);
    document.documentElement.dataset.theme = settings.theme;
  }, [settings]);
  return [settings, (some) => set((old) => ({ ...old, ...some }))];
}
