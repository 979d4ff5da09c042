import type { Config, Node } from "./server";

/** Each node's row has a bar of all layers, in which its own are filled. */
export function Fleet({ config }: { config: Config }) {
  const { nodes, parallel, dtype, limits } = config;
  const count = Math.max(1, ...nodes.map((node) => (node.layers?.[1] ?? 0) + 1));
  const how = parallel === "mp" ? "Layers split" : "Replicas";
  return (
    <section aria-label="Fleet">
      <h2>Fleet</h2>
      <p className="hint">
        {nodes.length > 1 && `${how} · `}
        {dtype && `${dtype} · `}context {limits.context}
      </p>
      <ul className="nodes">
        {nodes.map((node) => {
          const [first, last] = node.layers ?? [0, -1];
          const share = (layers: number) => `${(100 * layers) / count}%`;
          return (
            <li key={node.rank}>
              <p>
                <b>{node.name}</b>
                <span>{`${node.backend}:${node.device}`}</span>
              </p>
              <div className={node.requests ? "bar busy" : "bar"}>
                <div style={{ marginLeft: share(first), width: share(last - first + 1) }} />
              </div>
              <p>
                <span>{holdings(node)}</span>
                <span>{size(node.weight_bytes)}</span>
              </p>
            </li>
          );
        })}
      </ul>
    </section>
  );
}

function holdings({ layers, embedding }: Node): string {
  const range =
    layers && (layers[0] === layers[1] ? `layer ${layers[0]}` : `layers ${layers.join("–")}`);
  return [range, embedding && "embedding, head"].filter(Boolean).join(", ") || "spare";
}

function size(bytes: number): string {
  return bytes < 1e9 ? `${Math.ceil(bytes / 1e6)}\xa0MB` : `${(bytes / 1e9).toFixed(1)}\xa0GB`;
}
