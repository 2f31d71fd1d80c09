import { useChat } from "@ai-sdk/react";
import { useState } from "react";
import { createRoot } from "react-dom/client";

function Chat() {
  const { id, messages, sendMessage, status } = useChat();
  const [text, setText] = useState("");

  function type(typed) {
    setText(typed);
    if (status !== "ready") return; // the history isn't final yet
    const next = { role: "user", parts: [{ type: "text", text: typed }] };
    const body = JSON.stringify({ id, messages: typed ? [...messages, next] : undefined });
    fetch("/api/hint", { method: "POST", body }).catch(() => {});
  }

  function send(event) {
    event.preventDefault();
    sendMessage({ text });
    setText(""); // and no hint: the completion is about to adopt the last one
  }

  return (
    <form onSubmit={send}>
      {messages.map((message) => (
        <p key={message.id} className={message.role}>
          {message.parts.map((part) => (part.type === "text" ? part.text : "")).join("")}
        </p>
      ))}
      <input aria-label="Message" value={text} onChange={(event) => type(event.target.value)} />
      <button type="submit" disabled={!text || status !== "ready"}>
        Send
      </button>
      <p>The server sees your text before you send it, and replies sooner.</p>
    </form>
  );
}

createRoot(document.querySelector("main")).render(<Chat />);
