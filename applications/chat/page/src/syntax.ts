// Which of a reply's Markdown is taken as markup. A model also writes sums, paths and code without
// quoting them, so markup that might be plain text is shown as it was written.

import { Lexer, type MarkedToken, type Token, Tokenizer, type Tokens } from "marked";

const JOINED_BEFORE = /[\p{L}\p{M}\p{N})\]}/\\*._^=]$/u;
const JOINED_AFTER = /^(\.?[\p{L}\p{N}]|[([{/\\*])/u;
/** These scripts set bold words right against others. */
const UNSPACED = /[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{scx=Hang}\p{scx=Thai}]/gu;
/** As between the stars of `COUNT(*) or SUM(*)`, or of `"*" or "*"`. */
const INSIDE_OUT = /^([)\]},;]|["'`]\s)|([([{]|\s["'`])$/;

class WithoutDefinitions extends Tokenizer {
  /** `[Answer]: 42` would define a link, and show nothing. */
  def = () => undefined;
}

export function lex(text: string): Token[] {
  return Lexer.lex(text, { gfm: true, breaks: true, tokenizer: new WithoutDefinitions() });
}

/** `before` and `after` are the text on either side of the token. */
export function isMarkup(token: MarkedToken, before: string, after: string): boolean {
  switch (token.type) {
    case "em": // Not `_private_`, `2*3*4` or `*.*`.
      return /^\*.*\p{L}/su.test(token.raw) && standsApart(before, token.text, after);
    case "strong": // Not `__init__`, nor `2**3**4`.
      return token.raw.startsWith("*") && standsApart(spaced(before), token.text, spaced(after));
    case "del": // Not `5~10 and 20~30`.
      return token.raw.startsWith("~~") && standsApart(spaced(before), token.text, spaced(after));
    case "br": // Not a shell command's trailing backslash.
      return !token.raw.includes("\\");
    case "paragraph": // Not code, whose indentation would go.
      return !/\n(\t| {2,})\S/.test(token.raw);
    case "heading": // Not a sum with a line under it.
      return /^ *#/.test(token.raw) && !!token.text && token.raw.trimEnd().endsWith(token.text);
    case "blockquote": // Not `>= 5`, nor Python's `>>>`.
      return !/^ *>\S/m.test(token.raw) && !!token.text.trim();
    case "list": // Not the answer `42.`
      return token.items.every((item) => item.text.trim());
    case "table":
      return !hasSurplusCells(token);
    case "link":
    case "image":
      return /^(https?|mailto):/i.test(token.href) && !token.title;
    case "escape": // `\(x\)` and `C:\*.txt` keep their backslashes.
    case "html":
      return false;
    default:
      return true;
  }
}

function standsApart(before: string, inner: string, after: string): boolean {
  return !JOINED_BEFORE.test(before) && !INSIDE_OUT.test(inner) && !JOINED_AFTER.test(after);
}

function spaced(text: string): string {
  return text.replaceAll(UNSPACED, " ");
}

/** Markdown drops those that have no heading. */
function hasSurplusCells({ raw, header }: Tokens.Table): boolean {
  const rows = raw.split("\n").map((row) => row.replaceAll(/\\./g, "").trim());
  return rows.some((row) => row.replaceAll(/^\||\|$/g, "").split("|").length > header.length);
}
