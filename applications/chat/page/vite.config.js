import { createHash } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { defineConfig } from "vite";

// The build is committed. With this, a test can tell that it is stale without needing Node.
const stamp = {
  name: "stamp",
  generateBundle() {
    const sources = readdirSync("src").map((name) => `src/${name}`);
    const hash = createHash("sha256");
    for (const path of ["index.html", "package-lock.json", ...sources.sort()]) {
      hash.update(readFileSync(path, "utf8").replaceAll("\r", ""));
    }
    this.emitFile({ type: "asset", fileName: "source.sha256", source: hash.digest("hex") });
  },
};

export default defineConfig({
  base: "./",
  plugins: [stamp],
  build: {
    outDir: "../static",
    emptyOutDir: true,
    license: { fileName: "licenses.txt" },
    modulePreload: { polyfill: false },
    rolldownOptions: { output: { entryFileNames: "page.js", assetFileNames: "page[extname]" } },
  },
  server: { proxy: { "^/(chat|config)$": { target: "http://127.0.0.1:8080" } } },
});
