import { type ComponentProps, useState } from "react";

const ICONS = {
  chats: "M4 6h16M4 12h16M4 18h10",
  copied: "M5 13l4 4L19 7",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  earlier: "M15 6l-6 6 6 6",
  later: "M9 6l6 6-6 6",
  new: "M12 5v14M5 12h14",
  raw: "M8 7l-5 5 5 5M16 7l5 5-5 5",
  retry: "M20 12a8 8 0 1 1-2.6-5.9L20 8.5M20 4v4.5h-4.5",
  send: "M12 19V5M6 11l6-6 6 6",
  settings: "M4 7h16M4 17h16M9 4v6M15 14v6",
  stop: "M7 7h10v10H7z",
};

type Props = ComponentProps<"button"> & { icon: keyof typeof ICONS; label: string };

export function Button({ icon, label, children, ...rest }: Props) {
  return (
    <button type="button" aria-label={label} title={label} {...rest}>
      <svg viewBox="0 0 24 24" aria-hidden>
        <path d={ICONS[icon]} />
      </svg>
      {children}
    </button>
  );
}

export function Copy({ text, label }: { text: string; label: string }) {
  const [isCopied, setCopied] = useState(false);
  function copy() {
    // navigator.clipboard is missing where the page comes over plain HTTP from another machine.
    const fill = (event: ClipboardEvent) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    if (navigator.clipboard) navigator.clipboard.writeText(text);
    else document.execCommand("copy");
    document.removeEventListener("copy", fill);
    setCopied(true);
    setTimeout(() => setCopied(false), 1500);
  }
  return <Button icon={isCopied ? "copied" : "copy"} label={label} onClick={copy} />;
}
