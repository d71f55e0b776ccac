// Reads a Mermaid diagram from standard input and prints it as SVG, under Mermaid's default limits.
import { readFileSync } from "node:fs";
import mermaid from "mermaid";

const text = readFileSync(0, "utf8");
await mermaid.parse(text);
process.stdout.write((await mermaid.render("diagram", text)).svg);
