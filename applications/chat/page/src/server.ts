// The two routes that the page uses. Their paths are relative, so it works behind a proxy too.

import { useEffect, useState } from "react";

/** The name of the model without any adapter. */
export const BASE = "base";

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
  models: string[];
  parallel: "mp" | "dp";
  dtype: string;
  system_prompt: string;
  max_new_tokens: number;
  temperature: number;
  top_p: number;
  top_k: number;
  limits: { context: number };
  nodes: Node[];
}

export interface Message {
  role: "user" | "assistant";
  content: string;
  reasoning_content?: string;
}

export interface Delta {
  model: string;
  checkpoint?: string;
  reasoning: string;
  text: string;
}

export interface Figures {
  num_tokens: number;
  tokens_per_second: number;
  time_to_first_token_ms: number;
  finish_reason: string;
}

export type Status = "connecting" | "ready" | "loading" | "locked" | "unreachable";

/** The server will not take these messages, however often they are sent. */
export class Refused extends Error {}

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

function figuresOf(event: Figures): Figures {
  const { num_tokens, tokens_per_second, time_to_first_token_ms, finish_reason } = event;
  return { num_tokens, tokens_per_second, time_to_first_token_ms, finish_reason };
}

/** Throws an error that is fit to be shown. */
export async function streamChat(
  body: object,
  key: string,
  signal: AbortSignal,
  onDelta: (delta: Delta) => void,
): Promise<Figures> {
  const request = { method: "POST", body: JSON.stringify(body), headers: headers(key), signal };
  const response = await fetch("chat", request).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (!response.ok) {
    const refusal = await response.json().catch(() => ({}));
    const kind = [400, 413].includes(response.status) ? Refused : Error;
    throw new kind(refusal.error ?? `The server answered ${response.status}.`);
  }
  const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const chunk = await reader.read().catch(() => undefined);
    if (!chunk || chunk.done) throw new Error("The connection broke off.");
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop()!;
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const event = JSON.parse(line.slice(6));
      const { error, done, token, reasoning = "", model, checkpoint } = event;
      if (error) throw new Error(error);
      onDelta({ model, checkpoint, reasoning, text: token });
      if (done) return figuresOf(event);
    }
  }
}
