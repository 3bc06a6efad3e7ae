// The stored form of the chat, which lets it outlive a reload. `SHAPE` defines the format, and `VERSION` names it.

import { byId, say } from "./dom.js";
import { recall, remember } from "./storage.js";

const VERSION = 2;

const isText = (value) => typeof value === "string";
const isPlace = (value) => Number.isInteger(value) && value >= 0;
const isBoolean = (value) => typeof value === "boolean";
const exactly = (wanted) => (value) => value === wanted;
const either = (...tests) => (value) => tests.some((test) => test(value));
const nullOr = (test) => either(exactly(null), test);
const listOf = (test) => (value) => Array.isArray(value) && value.every(test);
const having = (tests) => (value) => Object.entries(tests).every(([key, test]) => test(value?.[key]));

const MARKS = listOf(having({ kind: isText, start: isPlace, end: isPlace }));
const IMAGES = listOf(having({ name: isText, url: nullOr((url) => isText(url) && url.startsWith("data:image/")) }));
const FAULT = having({
  kind: isText,
  message: isText,
  offset: nullOr(isPlace),
  call: nullOr(isPlace),
  path: listOf(either(isText, isPlace)),
});
const QUESTION = having({ role: exactly("user"), content: isText, images: IMAGES });
const REPLY = having({
  role: exactly("assistant"),
  model: isText,
  status: isText,
  isEdited: isBoolean,
  reasoning: isText,
  content: isText,
  calls: listOf(having({ id: isText, name: isText, arguments: isText, status: isText, result: isText })),
  traces: listOf(having({ kind: isText, text: isText })),
  prompt: nullOr(having({ text: isText, tokens: nullOr(isPlace), marks: MARKS })),
  marks: MARKS,
  faults: listOf(FAULT),
  otherFormats: listOf(isText),
  laterTries: listOf(having({ start: isPlace, problems: listOf(isText), isMasked: isBoolean })),
  maskedValues: listOf(having({ callId: isText, argument: isText, value: isText })),
});
const SHAPE = having({ version: exactly(VERSION), messages: listOf(either(QUESTION, REPLY)), attached: IMAGES });

// If the chat does not fit, its largest parts are left out in turn. Each is a key whose values become null.
const ATTEMPTS = [
  { without: [], loss: "" },
  { without: ["prompt"], loss: "the exact prompts" },
  { without: ["url"], loss: "the images" },
  { without: ["prompt", "url"], loss: "the images and the exact prompts" },
];

/** The chat's messages, and the images that are attached to the next one. */
export function loadChat() {
  const text = recall("chat");
  const saved = migrated(parsed(text));
  if (SHAPE(saved)) return saved;
  if (text !== null) {
    const cause = isPlace(saved?.version) && saved.version !== VERSION ? "is from another version" : "is damaged";
    const copy = remember("chat.unread", text) ? " A copy is in session storage, as tabby-core.chat.unread." : "";
    say(byId("storage-notice"), `The saved chat ${cause}, so this is a new one.${copy}`);
  }
  return { messages: [], attached: [] };
}

export function saveChat({ messages, attached }) {
  for (const { without, loss } of ATTEMPTS) {
    const leaveOut = (key, value) => (without.includes(key) ? null : value);
    if (remember("chat", JSON.stringify({ version: VERSION, messages, attached }, leaveOut))) {
      reportLoss(loss);
      return;
    }
  }
  reportLoss("the latest changes");
}

export function reportLoss(loss) {
  say(byId("storage-notice"), loss && `The browser's storage is full or turned off. A reload will lose ${loss}.`);
}

/** Version 1 has no record of a reply's tries. */
function migrated(saved) {
  if (saved?.version !== 1 || !Array.isArray(saved.messages)) return saved;
  const withTries = (message) => (message?.role === "assistant" ? { laterTries: [], maskedValues: [], ...message } : message);
  return { ...saved, version: 2, messages: saved.messages.map(withTries) };
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
