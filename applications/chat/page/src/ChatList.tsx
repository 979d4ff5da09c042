import { Button } from "./Button";
import { type Chat, remove } from "./chats";

const TITLE_CHARS = 80;

export function ChatList({ chats, current }: { chats: Chat[]; current: string }) {
  if (!chats.length) return <p className="hint">Conversations are kept in this browser.</p>;
  return (
    <ul className="chats">
      {chats.map(({ id, turns }) => {
        const title = [...turns[0].prompt.slice(0, 2 * TITLE_CHARS)].slice(0, TITLE_CHARS).join("");
        return (
          <li key={id} aria-current={id === current}>
            <a href={`#${id}`}>{title}</a>
            <Button
              icon="delete"
              label="Delete"
              onClick={() => confirm(`Delete “${title}”?`) && remove(id)}
            />
          </li>
        );
      })}
    </ul>
  );
}
