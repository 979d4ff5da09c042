// Markdown as React elements. No string ever becomes HTML, and no image is ever fetched.

import { Lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { createElement, Fragment, memo, type ReactNode } from "react";
import { Copy } from "./Button";

const ENTITIES: Record<string, string> = { amp: "&", lt: "<", gt: ">", quot: '"', nbsp: "\xa0" };

export const Markdown = memo(({ text }: { text: string }) => {
  let content: ReactNode = text;
  try {
    content = all(Lexer.lex(text, { gfm: true, breaks: true }));
  } catch {
    // Nested deeper than the stack is. It is shown as it stands.
  }
  return <div className="markdown">{content}</div>;
});

function all(tokens: Token[]): ReactNode {
  return tokens.map((token, i) => <Fragment key={i}>{one(token as MarkedToken)}</Fragment>);
}

function one(token: MarkedToken): ReactNode {
  switch (token.type) {
    case "space":
    case "def":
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
      return createElement(`h${Math.min(token.depth + 1, 6)}`, null, all(token.tokens));
    case "text":
      if (token.tokens) return all(token.tokens);
      return token.text.replace(/&(amp|lt|gt|quot|nbsp);/g, (_, name) => ENTITIES[name]);
    case "escape":
      return token.text;
    case "codespan":
      return <code>{token.text}</code>;
    case "code":
      return <Code {...token} />;
    case "list": {
      const items = all(token.items);
      return token.ordered ? <ol start={Number(token.start)}>{items}</ol> : <ul>{items}</ul>;
    }
    case "list_item":
      return <li>{all(token.tokens)}</li>;
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "table":
      return <Table {...token} />;
    case "link":
    case "image":
      if (!/^(https?|mailto):/i.test(token.href)) return token.raw;
      return (
        <a href={token.href} title={token.href} target="_blank" rel="noreferrer">
          {token.text ? all(token.tokens) : token.href}
        </a>
      );
    case "html":
      return token.block ? <p className="verbatim">{token.raw.trimEnd()}</p> : token.raw;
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
