// Builds what the server serves, or with the argument `npm`, the npm package's code.
import { cp, readFile, rm } from "node:fs/promises";
import { build, transform } from "esbuild";

const stylesAsText = {
  name: "styles-as-text",
  setup(bundler) {
    bundler.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { code } = await transform(await readFile(path), { loader: "css", minify: true });
      return { contents: code, loader: "text" };
    });
  },
};

const forNpm = process.argv[2] === "npm";
const outdir = forNpm ? "dist" : "../earlyfill/api/static";
const common = { outdir, bundle: true, format: "esm", target: "es2022", plugins: [stylesAsText] };

await rm(outdir, { recursive: true, force: true });
const banner = { js: "/*! earlyfill, with marked (c) MarkedJS and Christopher Jeffrey. MIT. */" };
if (forNpm) {
  await build({
    ...common,
    entryPoints: ["src/index.ts", "src/widget.ts"],
    splitting: true,
    banner,
  });
} else {
  const entryPoints = { earlyfill: "src/widget.ts", demo: "src/demo/main.ts" };
  await build({ ...common, entryPoints, banner, minify: true });
  const attach = { "earlyfill-attach": "src/attach/main.ts" }; // a classic script
  await build({ ...common, entryPoints: attach, format: "iife", minify: true });
  await cp("pages", outdir, { recursive: true });
}
