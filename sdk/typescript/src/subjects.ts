// A server counts by UUID. How subjects map to UUIDs is a stored format, shared with Python.

import { sha256 } from "@noble/hashes/sha2";
import { bytesToHex } from "@noble/hashes/utils";
import { cached } from "./cached.js";

const MAX_SPELLED_LENGTH = 48;
// Python's SDK gives client addresses UUIDs that start like this, so no key or tenant may keep one.
const ADDRESS_PREFIX = "add4e550-0000-8";
const encoder = new TextEncoder();

export function isUuid(text: string): boolean {
  return /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i.test(text);
}

/** Returns the function that gives a key's or a tenant's UUID in this namespace. */
export function subjectsIn(namespace: string): (subject: string) => string {
  const prefix = escape(namespace);
  const uuidOf = cached(16_384, (subject) => {
    const spelled = isUuid(subject) ? subject.toLowerCase() : subject;
    if (isUuid(spelled) && !spelled.startsWith(ADDRESS_PREFIX)) return spelled;
    const hex = digest(`${prefix}/${spelled}`);
    const variant = ((parseInt(hex.charAt(16), 16) & 3) | 8).toString(16);
    const middle = `${hex.slice(8, 12)}-5${hex.slice(13, 16)}-${variant}${hex.slice(17, 20)}`;
    return `${hex.slice(0, 8)}-${middle}-${hex.slice(20, 32)}`;
  });
  return (subject) => uuidOf(isLong(subject) ? digest(subject) : subject);
}

/** Returns the SHA-256 in hex. Web Crypto's is asynchronous, which would split batches. */
export function digest(text: string): string {
  return bytesToHex(sha256(utf8(text)));
}

function isLong(subject: string): boolean {
  // Python counts code points, and each takes at most two of JavaScript's units.
  if (subject.length <= MAX_SPELLED_LENGTH) return false;
  return subject.length > 2 * MAX_SPELLED_LENGTH || Array.from(subject).length > MAX_SPELLED_LENGTH;
}

function escape(namespace: string): string {
  const escaped = Array.from(utf8(namespace), (byte) => {
    const character = String.fromCharCode(byte);
    if (/[\w.~@-]/.test(character)) return character;
    return `%${byte.toString(16).toUpperCase().padStart(2, "0")}`;
  }).join("");
  return escaped.length <= MAX_SPELLED_LENGTH ? escaped : `#${digest(escaped).slice(0, 40)}`;
}

/** Keeps a lone surrogate, as Python does. TextEncoder would give them all the same bytes. */
function utf8(text: string): Uint8Array {
  const pieces = text.split(/(\p{Surrogate})/u);
  if (pieces.length === 1) return encoder.encode(text);
  const bytes = pieces.flatMap((piece, index) => {
    const unit = piece.charCodeAt(0);
    if (index % 2 === 0) return [...encoder.encode(piece)];
    return [0xed, 0x80 | ((unit >> 6) & 0x3f), 0x80 | (unit & 0x3f)];
  });
  return Uint8Array.from(bytes);
}
