// Builds what the server serves, or with the argument `npm`, the npm package's code.
import { cp, readFile, rm, writeFile } from "node:fs/promises";
import { minify } from "@swc/core";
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

// One file beside the widget, under a name that the server knows.
const mathApart = {
  name: "math-apart",
  setup(bundler) {
    bundler.onResolve({ filter: /\/math\.js$/ }, () => ({
      path: "./earlyfill-math.js",
      external: true,
    }));
  },
};

// marked's bundle can't be cut down, and only its lexer is used. Its source map has the modules.
const markedLexerOnly = {
  name: "marked-lexer-only",
  async setup(bundler) {
    const map = await readFile(new URL(`${import.meta.resolve("marked")}.map`), "utf8");
    const { sources, sourcesContent } = JSON.parse(map);
    const entry = `export { _Lexer as Lexer } from "./Lexer.ts";
      export { _Tokenizer as Tokenizer } from "./Tokenizer.ts";`;
    const namespace = "marked";
    bundler.onResolve({ filter: /^marked$/ }, ({ path }) => ({ path, namespace }));
    bundler.onResolve({ filter: /./, namespace }, ({ path }) => ({ path, namespace }));
    bundler.onLoad({ filter: /./, namespace }, ({ path }) => ({
      contents:
        path === "marked" ? entry : sourcesContent[sources.indexOf(`../src${path.slice(1)}`)],
      loader: "ts",
    }));
  },
};

const forNpm = process.argv[2] === "npm";
const outdir = forNpm ? "dist" : "../earlyfill/api/static";
const plugins = [stylesAsText, markedLexerOnly];
const common = { outdir, bundle: true, format: "esm", target: "es2022", plugins };

await rm(outdir, { recursive: true, force: true });
const credits = [
  "marked (c) MarkedJS and Christopher Jeffrey",
  "character-entities-html4 (c) Titus Wormer",
  "Temml (c) Ron Kok, Khan Academy and others",
];
const banner = { js: `/*! earlyfill, with ${credits.join("; ")}. All MIT. */` };
if (forNpm) {
  await build({
    ...common,
    entryPoints: ["src/index.ts", "src/widget.ts"],
    splitting: true,
    banner,
  });
} else {
  const entryPoints = {
    earlyfill: "src/widget.ts",
    "earlyfill-math": "src/widget/math.ts",
    demo: "src/demo/main.ts",
  };
  const small = { minify: true, charset: "utf8" }; // a module is always read as UTF-8
  await build({ ...common, ...small, entryPoints, banner, plugins: [...plugins, mathApart] });
  // A second minifier takes 3% more off the widget, which has a limit on its size.
  const widget = `${outdir}/earlyfill.js`;
  const again = { module: true, compress: { passes: 3 }, format: { comments: "some" } };
  await writeFile(widget, (await minify(await readFile(widget, "utf8"), again)).code);
  const attach = { "earlyfill-attach": "src/attach/main.ts" }; // a classic script
  await build({ ...common, entryPoints: attach, format: "iife", minify: true });
  await cp("pages", outdir, { recursive: true });
}
