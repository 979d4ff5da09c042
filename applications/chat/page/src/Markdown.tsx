// Markdown as React elements. No string ever becomes HTML, and no image is ever fetched.

import { type MarkedToken, type Token, type Tokens } from "marked";
import { createElement, Fragment, memo, type ReactNode } from "react";
import { Copy } from "./Button";
import { isMarkup, lex } from "./syntax";

const BLOCKS = ["paragraph", "heading", "blockquote", "list", "table"];

export const Markdown = memo(({ text }: { text: string }) => {
  let content: ReactNode = text;
  try {
    content = all(lex(text));
  } catch {
    // Nested deeper than the stack is. It is shown as it stands.
  }
  return <div className="markdown">{content}</div>;
});

function all(tokens: Token[]): ReactNode {
  return (tokens as MarkedToken[]).map((token, i) => {
    const [before, after] = [tokens[i - 1]?.raw ?? "", tokens[i + 1]?.raw ?? ""];
    return (
      <Fragment key={i}>{isMarkup(token, before, after) ? markup(token) : plain(token)}</Fragment>
    );
  });
}

function plain(token: MarkedToken): ReactNode {
  const isBlock = token.type === "html" ? token.block : BLOCKS.includes(token.type);
  return isBlock ? <p dir="auto">{token.raw.trimEnd()}</p> : token.raw;
}

function markup(token: MarkedToken): ReactNode {
  switch (token.type) {
    case "space":
      return null;
    case "br":
    case "hr":
      return createElement(token.type);
    case "strong":
    case "em":
    case "del":
    case "blockquote":
      return createElement(token.type, null, all(token.tokens));
    case "paragraph":
      return <p dir="auto">{all(token.tokens)}</p>;
    case "heading":
      return createElement(`h${Math.min(token.depth + 1, 6)}`, { dir: "auto" }, all(token.tokens));
    case "text":
      return token.tokens ? all(token.tokens) : token.raw;
    case "codespan":
      return <code>{token.text}</code>;
    case "code":
      return <Code {...token} />;
    case "list":
      return <List {...token} />;
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "table":
      return <Table {...token} />;
    case "link":
    case "image":
      return (
        <a href={token.href} title={token.href} target="_blank" rel="noreferrer">
          {token.text ? all(token.tokens) : token.href}
        </a>
      );
  }
}

function Code({ lang, text }: Tokens.Code) {
  return (
    <figure>
      <figcaption>
        <span>{lang}</span>
        <Copy text={text} label="Copy code" />
      </figcaption>
      <pre tabIndex={0}>{text}</pre>
    </figure>
  );
}

/** Each item has the number or sign that it was written with. */
function List({ ordered, items }: Tokens.List) {
  const markers = items.map((item) => item.raw.trimStart().split(/\s/, 1)[0].replace("*", "•"));
  const Tag = ordered ? "ol" : "ul";
  const width = Math.max(...markers.map((marker) => marker.length));
  return (
    <Tag dir="auto" style={{ paddingInlineStart: `${width + 2}ch` }}>
      {items.map((item, i) => (
        <li key={i} style={{ listStyleType: `"${markers[i]} "` }}>
          {all(item.tokens)}
        </li>
      ))}
    </Tag>
  );
}

function Table({ header, rows }: Tokens.Table) {
  const row = (cells: Tokens.TableCell[], key: number) => (
    <tr key={key}>
      {cells.map(({ header, align, tokens }, key) =>
        createElement(header ? "th" : "td", { key, style: { textAlign: align } }, all(tokens)),
      )}
    </tr>
  );
  return (
    <table>
      <thead>{row(header, 0)}</thead>
      <tbody>{rows.map(row)}</tbody>
    </table>
  );
}
