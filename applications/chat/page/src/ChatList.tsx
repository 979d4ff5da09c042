import { Button } from "./Button";
import { type Chat, remove } from "./chats";
import { stop } from "./requests";

const TITLE_CHARS = 80;

export function ChatList({ chats, current }: { chats: Chat[]; current: string }) {
  if (!chats.length) return <p className="hint">Conversations are kept in this browser.</p>;
  return (
    <ul className="chats">
      {chats.map((chat) => {
        const { id, turns, draft } = chat;
        const opening = (turns[0]?.prompt.text ?? draft).slice(0, 2 * TITLE_CHARS);
        const title = [...opening].slice(0, TITLE_CHARS).join("");
        function onDelete() {
          if (!confirm(`Delete “${title}”?`)) return;
          stop(chat);
          remove(chat);
        }
        return (
          <li key={id} aria-current={id === current}>
            <a href={`#${id}`}>
              {!turns.length && <i>Draft: </i>}
              <bdi>{title}</bdi>
            </a>
            <Button icon="delete" label="Delete" onClick={onDelete} />
          </li>
        );
      })}
    </ul>
  );
}
