/**
 * Fingerprints the text that the page shows, by which it proves its chat to the server.
 *
 * proxy/screen.py cuts and hashes a chat's turns in the same way.
 */

const MOST_FINGERPRINTS = 4000;
const JOINT = "\0"; // between two text nodes that may belong to one phrase
const PHRASE = /[\p{L}\p{N}]+(?:[ \xa0\0]+[\p{L}\p{N}]+)*/gu;
const MOST_PARTS = 3; // a label, a message and a time

const CRC_TABLE = Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  return crc;
});
const encoder = new TextEncoder();

function fingerprint(phrase: string, salt: number): string {
  let crc = -1;
  for (const byte of encoder.encode(phrase.replace(/[ \xa0\0]/g, ""))) {
    crc = (crc >>> 8) ^ (CRC_TABLE[(crc ^ byte) & 255] as number);
  }
  return (Math.imul(~crc ^ salt, 0x9e3779b1) >>> 0).toString(16).padStart(8, "0");
}

/** Any element but a span ends a phrase, as the Markdown that it came from does. */
function shownText(node: Node): string {
  if (node instanceof Text) return node.data;
  if (node instanceof HTMLElement) {
    const isField = node.isContentEditable || node instanceof HTMLTextAreaElement;
    if (isField || getComputedStyle(node).display === "none") return "\n";
  } else if (node instanceof Element) {
    return "\n"; // a drawing or a formula
  }
  const assigned = node instanceof HTMLSlotElement ? node.assignedNodes() : [];
  const children = assigned.length ? assigned : ((node as Element).shadowRoot ?? node).childNodes;
  const text = Array.from(children, shownText).join("");
  const edge = node instanceof HTMLSpanElement ? JOINT : node instanceof Element ? "\n" : "";
  return edge + text + edge;
}

/** A span may be a piece of a streamed reply, or a label beside it. So both readings count. */
function readings(phrase: string): string[] {
  const parts = phrase.split(JOINT).filter((each) => each.trim());
  return parts.length > 1 && parts.length <= MOST_PARTS ? [...parts, phrase] : [phrase];
}

export class Screen {
  readonly salt = crypto.getRandomValues(new Uint32Array(1))[0] as number;
  #text = "";
  #fingerprints = "";

  /** Returns the fingerprints of the last phrases, in the order of the page. */
  read(): string {
    const text = shownText(document.body);
    if (text !== this.#text) {
      const phrases = (text.match(PHRASE) ?? []).flatMap(readings).slice(-MOST_FINGERPRINTS);
      this.#fingerprints = phrases.map((each) => fingerprint(each, this.salt)).join(" ");
      this.#text = text;
    }
    return this.#fingerprints;
  }
}
