// What the browser keeps for us. Storage may be full, forbidden, or hold another version's data.

const PREFIX = "mlxcluster.";
const FORMAT = 1;

export function load<T>(name: string): T | undefined {
  try {
    const stored = JSON.parse(localStorage.getItem(PREFIX + name) ?? "null");
    return stored?.format === FORMAT ? stored.value : undefined;
  } catch {
    return undefined;
  }
}

/** Whether it worked. With no value, the name is forgotten. */
export function save(name: string, value?: unknown): boolean {
  try {
    if (value === undefined) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, JSON.stringify({ format: FORMAT, value }));
    return true;
  } catch {
    return false;
  }
}

export function names(): string[] {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    return keys.map((key) => key.slice(PREFIX.length));
  } catch {
    return [];
  }
}
