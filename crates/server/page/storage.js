// The chats' records in IndexedDB, which has room for photos. docs/chat.md describes the format.

const VERSION = 1;
const STORE = "records";
export const SUMMARY = "summary";

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("tailrace", VERSION);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: ["chat", "id"] }).createIndex("id", "id");
  const database = await result(request);
  // A newer page in another tab cannot migrate the records while this one has them open.
  database.onversionchange = () => database.close();
  const channel = new BroadcastChannel("tailrace");
  return { database, channel };
}

const opened = open();
const store = async (mode) => (await opened).database.transaction(STORE, mode).objectStore(STORE);
/** An array sorts after every string. */
const wholeChat = (chat) => IDBKeyRange.bound([chat], [chat, []]);

export const readSummaries = async () => result((await store("readonly")).index("id").getAll(SUMMARY));
export const readChat = async (chat) => result((await store("readonly")).getAll(wholeChat(chat)));

/** Writes all the records or none. One that is marked `removed` is deleted, and a summary takes its chat with it. */
export async function write(records) {
  const target = await store("readwrite");
  for (const record of records) {
    if (!record.removed) target.put(record);
    else target.delete(record.id === SUMMARY ? wholeChat(record.chat) : [record.chat, record.id]);
  }
  await new Promise((resolve, reject) => {
    target.transaction.oncomplete = resolve;
    target.transaction.onabort = () => reject(target.transaction.error);
    // Otherwise the commit waits for this page, which may be closing.
    target.transaction.commit();
  });
  (await opened).channel.postMessage(records);
}

export function onOtherTabsWrites(listener) {
  opened.then(({ channel }) => (channel.onmessage = ({ data }) => listener(data)), () => {});
}

export function explain(error) {
  const reasons = {
    QuotaExceededError: "The browser's storage is full, so the latest messages are not saved. Delete some chats to make room.",
    VersionError: "A newer version of tailrace saved the chats in this browser. They are left as they are, and new ones are not saved.",
    InvalidStateError: "Chats are no longer being saved. Reload the page.",
  };
  return reasons[error?.name] ?? "The browser does not let this page store anything, so chats last only until it is closed or reloaded.";
}
