/** Importing this registers `<earlyfill-chat>`. */

import { EarlyfillChat } from "./widget/element.js";

export * from "./index.js";
export type { Strings } from "./widget/strings.js";
export { EarlyfillChat };

if (!customElements.get("earlyfill-chat")) customElements.define("earlyfill-chat", EarlyfillChat);
