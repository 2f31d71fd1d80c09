/** `<earlyfill-chat>`: its attributes, events and life cycle. */

import { Chat, type ChatEvents, type ChatOptions, signOutOf } from "../client/chat.js";
import { claimOf, subject } from "../client/claim.js";
import { MODES } from "../client/protocol.js";
import { onSignOut, SignOuts } from "../client/sign-outs.js";
import { consent, onConsent, setConsent } from "./consent.js";
import { Labels } from "./labels.js";
import { Panel } from "./panel.js";
import type { Strings } from "./strings.js";
import styles from "./styles.css";

const RELAYED = ["ready", "status", "submit", "turn", "error", "signout"] as const;
const SCRIPT = import.meta.url;
// Two widgets under one key would have one conversation, and take it from each other.
const keysInUse = new Set<string>();

type RelayedEvents = {
  [Type in (typeof RELAYED)[number] as `earlyfill-${Type}`]: CustomEvent<ChatEvents[Type]>;
};

declare global {
  interface HTMLElementTagNameMap {
    "earlyfill-chat": EarlyfillChat;
  }
  interface GlobalEventHandlersEventMap extends RelayedEvents {}
}

export class EarlyfillChat extends HTMLElement {
  static readonly observedAttributes = [
    "url",
    "mode",
    "token",
    "placeholder",
    "strings",
    "share-typing",
    "remember",
    "launcher",
    "open",
  ];

  readonly #root = this.attachShadow({ mode: "open" });
  readonly #labels = new Labels();
  readonly #panel = new Panel(this.#labels, {
    close: () => this.#setOpen(false),
    shareTyping: setConsent,
  });
  readonly #launcher = this.#labels.button("open", () => this.#setOpen(true), "launcher");
  #strings: Partial<Strings> = {};
  #getToken: ChatOptions["getToken"];
  #chat?: Chat;
  #stops: (() => void)[] = [];
  #stopListening?: () => void; // present while it is on the page
  // The page may not know of a sign-out in another tab, and go on offering that user's token.
  #signOuts = new SignOuts();
  #lastToken?: string;
  #signedOutToken?: string;
  #isDroppingToken = false;

  constructor() {
    super();
    const sheet = new CSSStyleSheet(); // unlike a <style>, this passes a strict CSP
    sheet.replaceSync(styles);
    this.#root.adoptedStyleSheets = [sheet];
    this.#root.append(this.#launcher, this.#panel.element);
    this.#relabel();
    // A page may have set these before this script loaded, which would hide the accessors.
    for (const name of ["strings", "getToken"] as const) {
      if (!Object.hasOwn(this, name)) continue;
      const value = this[name];
      Reflect.deleteProperty(this, name);
      Reflect.set(this, name, value);
    }
  }

  /** The headless client. Absent until a launcher opens; new with a `url`, `mode` or `remember`. */
  get chat(): Chat | undefined {
    return this.#chat;
  }

  get strings(): Partial<Strings> {
    return this.#strings;
  }

  set strings(strings: Partial<Strings>) {
    this.#strings = strings ?? {};
    this.#relabel();
  }

  /** Supplies a fresh token for each connection, instead of the `token` attribute. */
  get getToken(): ChatOptions["getToken"] {
    return this.#getToken;
  }

  set getToken(getToken: ChatOptions["getToken"]) {
    const cameLate = !this.#getToken && this.#chat?.state === "closed";
    this.#getToken = getToken;
    if (cameLate) this.#chat?.reconnect();
  }

  connectedCallback(): void {
    this.#stopListening = onSignOut(() => this.#heedSignOuts());
    this.#start();
  }

  disconnectedCallback(): void {
    this.#stopListening?.();
    this.#stopListening = undefined;
    this.#stop();
  }

  attributeChangedCallback(name: string, old: string | null, value: string | null): void {
    if (old === value || this.#isDroppingToken) return;
    if (["url", "mode", "remember"].includes(name)) this.#stop();
    else if (name === "token") this.#changeToken(old, value);
    else if (name === "placeholder") this.#relabel();
    else if (name === "strings") this.strings = JSON.parse(value ?? "{}");
    else if (name === "share-typing") this.#applyConsent();
    this.#start();
  }

  override focus(options?: FocusOptions): void {
    (this.#isShown() ? this.#panel.box.element : this.#launcher).focus(options);
  }

  /** In every tab of the site, erase the user's text, drop the `token`, and disconnect. */
  signOut(): void {
    const token = this.getAttribute("token");
    this.#dropToken();
    this.#erase(token);
  }

  #erase(token: string | null, otherTabs = true): void {
    if (this.#chat) this.#chat.signOut({ otherTabs });
    else signOutOf(this.#storageKey, token ? claimOf(token) : undefined);
    this.#trustTokens();
  }

  #trustTokens(): void {
    this.#signOuts = new SignOuts();
    this.#signedOutToken = undefined;
  }

  #dropToken(): void {
    this.#isDroppingToken = true;
    this.removeAttribute("token");
    this.#isDroppingToken = false;
  }

  /** The chat erases its own text. */
  #heedSignOuts(): void {
    const token = this.getAttribute("token") ?? this.#lastToken;
    if (this.#getToken && !token) return; // its first token will tell whom that concerns
    if (!this.#signOuts.missed(token ? claimOf(token) : undefined)) return;
    this.#signedOutToken = this.#lastToken;
    this.#dropToken();
  }

  async #token(): Promise<string | undefined> {
    this.#heedSignOuts();
    const token = await (this.#getToken?.() ?? this.getAttribute("token") ?? undefined);
    this.#lastToken ??= token;
    this.#heedSignOuts();
    if (token === this.#signedOutToken) return undefined;
    this.#lastToken = token;
    return token;
  }

  /** The server would name the new user too, but it may be slow or away. */
  #changeToken(old: string | null, token: string | null): void {
    // A placeholder that is replaced or removed must not sign anyone out of their other tabs.
    const isTheirs = !old || (token !== null && [undefined, subject(token)].includes(subject(old)));
    if (!isTheirs && !this.#getToken) this.#erase(old, Boolean(subject(old) ?? this.#chat?.server));
    if (token === null) return;
    this.#trustTokens();
    this.#chat?.reconnect();
  }

  get #url(): string {
    return this.getAttribute("url") ?? new URL("ws", SCRIPT).href;
  }

  get #storageKey(): string {
    const place = [...document.querySelectorAll(this.localName)].indexOf(this);
    let key = `earlyfill:${this.#url}#${this.id || place}`;
    while (keysInUse.has(key)) key += "+";
    return key;
  }

  #start(): void {
    if (this.#chat || !this.#stopListening || !this.#isShown()) return;
    const asked = this.getAttribute("mode");
    const storageKey = this.#storageKey;
    keysInUse.add(storageKey);
    const chat = new Chat({
      url: this.#url,
      // A misspelt mode must not mean more sharing than the page asked for.
      mode: asked === null ? undefined : (MODES.find((mode) => mode === asked) ?? "off"),
      getToken: () => this.#token(),
      storageKey,
      remember: this.hasAttribute("remember"),
      shareTyping: this.#mayShare(),
    });
    const relays = RELAYED.map((type) =>
      chat.on(type, (detail) => {
        const init = { detail, bubbles: true, composed: true };
        this.dispatchEvent(new CustomEvent(`earlyfill-${type}`, init));
      }),
    );
    this.#chat = chat;
    this.#stops = [this.#panel.show(chat), onConsent(() => this.#applyConsent()), ...relays];
    this.#stops.push(() => keysInUse.delete(storageKey));
  }

  #stop(): void {
    for (const stop of this.#stops.splice(0)) stop();
    this.#chat?.close();
    this.#chat = undefined;
  }

  #applyConsent(): void {
    if (this.#chat) this.#chat.shareTyping = this.#mayShare();
  }

  #mayShare(): boolean {
    return consent() ?? this.getAttribute("share-typing") !== "off";
  }

  #isShown(): boolean {
    return !this.hasAttribute("launcher") || this.hasAttribute("open");
  }

  #setOpen(open: boolean): void {
    if (!this.hasAttribute("launcher")) return;
    this.toggleAttribute("open", open);
    this.focus();
  }

  #relabel(): void {
    this.#labels.replace(this.#strings, this.#root);
    const { element } = this.#panel.box;
    element.placeholder = this.getAttribute("placeholder") ?? this.#labels.strings.placeholder;
  }
}
