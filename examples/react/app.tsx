import { bindTextarea, Chat, type Turn } from "earlyfill";
import "earlyfill/widget";
import { StrictMode, useEffect, useRef, useState } from "react";
import { createRoot } from "react-dom/client";

const SERVER = "ws://127.0.0.1:8000/ws";

declare module "react" {
  namespace JSX {
    interface IntrinsicElements {
      "earlyfill-chat": { url: string; "onearlyfill-turn"?: (event: CustomEvent<Turn>) => void };
    }
  }
}

function Widget() {
  const [wait, setWait] = useState<number | null>();
  return (
    <>
      <h2>The widget</h2>
      <earlyfill-chat
        url={SERVER}
        onearlyfill-turn={({ detail }) => setWait(detail.timings?.firstTextMs)}
      />
      {typeof wait === "number" && <p>The first text came after {wait.toFixed(1)} ms.</p>}
    </>
  );
}

function OwnInterface() {
  const textarea = useRef<HTMLTextAreaElement>(null);
  const [text, setText] = useState("");
  const [turns, setTurns] = useState<readonly Turn[]>([]);

  useEffect(() => {
    if (!textarea.current) return;
    const chat = new Chat({ url: SERVER, storageKey: "own-interface" });
    const unbind = bindTextarea(chat, textarea.current);
    chat.on("change", () => setTurns(chat.turns));
    return () => {
      unbind();
      chat.close();
    };
  }, []);

  return (
    <>
      <h2>Your own interface</h2>
      {turns.map((turn) => (
        <p key={turn.id}>
          <b>{turn.text}</b> {turn.reply}
        </p>
      ))}
      <label>
        Question, which the server sees as you type it ({text.length} characters)
        <textarea ref={textarea} value={text} onChange={(event) => setText(event.target.value)} />
      </label>
    </>
  );
}

createRoot(document.querySelector("main") as HTMLElement).render(
  <StrictMode>
    <h1>earlyfill in React</h1>
    <Widget />
    <OwnInterface />
  </StrictMode>,
);
