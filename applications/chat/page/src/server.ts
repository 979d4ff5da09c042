// The two routes that the page uses. Their paths are relative, so it works behind a proxy too.

import { useEffect, useState } from "react";

export interface Node {
  rank: number;
  name: string;
  backend: string;
  device: string;
  layers: [number, number] | null;
  embedding: boolean;
  weight_bytes: number;
  requests: number;
}

export interface Config {
  model_name: string;
  models: string[];
  parallel: "mp" | "dp";
  dtype: string;
  system_prompt: string;
  max_new_tokens: number;
  limits: { context: number };
  nodes: Node[];
}

export interface Figures {
  num_tokens: number;
  tokens_per_second: number;
  time_to_first_token_ms: number;
  finish_reason: string;
}

export type Status = "connecting" | "ready" | "loading" | "locked" | "unreachable";

const POLL_MS = 2000;
const PATIENCE_MS = 10_000;

function headers(key: string): HeadersInit {
  return key ? { Authorization: `Bearer ${key}` } : {};
}

/** The last config that was heard, and how the server stands now. */
export function useServer(key: string): { config?: Config; status: Status } {
  const [server, set] = useState<{ config?: Config; status: Status }>({ status: "connecting" });
  useEffect(() => {
    let timer = 0;
    let isCurrent = true;
    async function poll() {
      const news = await ask(key);
      if (!isCurrent) return;
      set((old) => ({ ...old, ...news }));
      timer = setTimeout(poll, POLL_MS);
    }
    poll();
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [key]);
  return server;
}

async function ask(key: string): Promise<{ config?: Config; status: Status }> {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const response = await fetch("config", { headers: headers(key), signal });
    if (!response.ok) return { status: response.status === 401 ? "locked" : "unreachable" };
    const config: Config = await response.json();
    return { config, status: config.nodes.length ? "ready" : "loading" };
  } catch {
    return { status: "unreachable" };
  }
}

/** Throws an error that is fit to be shown. */
export async function streamChat(
  body: object,
  key: string,
  signal: AbortSignal,
  onText: (text: string) => void,
): Promise<Figures> {
  const request = { method: "POST", body: JSON.stringify(body), headers: headers(key), signal };
  const response = await fetch("chat", request).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (!response.ok) {
    const refusal = await response.json().catch(() => ({}));
    throw new Error(refusal.error ?? `The server answered ${response.status}.`);
  }
  const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const chunk = await reader.read().catch(() => undefined);
    if (!chunk || chunk.done) throw new Error("The connection broke off.");
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop()!;
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const { error, done, token, full_text, ...figures } = JSON.parse(line.slice(6));
      if (error) throw new Error(error);
      if (done) return figures;
      onText(token);
    }
  }
}
