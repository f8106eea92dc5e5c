// Reads an image file for sending and keeping, and shows one that can be removed.

import { button, element } from "./dom.js";

/** The server's default `image_pixel_budget`. */
const MAX_PIXELS = 2048 * 2048;
const SMALL_BYTES = 1 << 20;
const SENT_AS_THEY_ARE = ["image/jpeg", "image/png", "image/webp", "image/gif"];
/** The server reads these, and most browsers do not. */
const UNSHOWN = /\.(hei[cf]|tiff?)$/i;

/** Gives a `data:` URL. A photo is scaled down: it is sent again with every turn, and stored. */
export async function readImage(file) {
  const original = await dataUrl(file);
  const image = element("img", { src: original });
  try {
    await image.decode();
  } catch (error) {
    if (UNSHOWN.test(file.name)) return original;
    throw error;
  }
  const pixels = image.naturalWidth * image.naturalHeight;
  const isSendable = SENT_AS_THEY_ARE.includes(file.type);
  if (isSendable && file.size <= SMALL_BYTES) return original;
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / pixels));
  const canvas = element("canvas", { width: Math.ceil(image.naturalWidth * scale), height: Math.ceil(image.naturalHeight * scale) });
  Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" }).drawImage(image, 0, 0, canvas.width, canvas.height);
  // WebP keeps transparency.
  const scaled = await new Promise((resolve) => canvas.toBlob(resolve, file.type === "image/jpeg" ? file.type : "image/webp", 0.85));
  return isSendable && !(scaled?.size < file.size) ? original : dataUrl(scaled);
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}

export const thumbnail = (src, remove) => button(element("img", { src, alt: "Remove image" }), remove, { title: "Remove" });
