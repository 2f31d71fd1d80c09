// Open WebUI runs its loader.js on every page. This adds earlyfill's tag.
const tag = document.createElement("script");
tag.src = "http://127.0.0.1:8000/earlyfill-attach.js";
tag.dataset.selector = "#chat-input";
document.head.append(tag);
