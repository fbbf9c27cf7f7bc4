// Compiles src/ twice: to dist/esm for `import`, and to dist/cjs for `require`.

import { execFileSync } from "node:child_process";
import { rmSync, writeFileSync } from "node:fs";

const tsc = (...options) =>
  execFileSync(process.execPath, ["node_modules/typescript/bin/tsc", ...options], {
    stdio: "inherit",
  });

rmSync("dist", { recursive: true, force: true });
tsc();
tsc("--noCheck", "--module", "commonjs", "--moduleResolution", "bundler", "--outDir", "dist/cjs");
writeFileSync("dist/cjs/package.json", '{ "type": "commonjs" }\n');
