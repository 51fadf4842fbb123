// The kinds of media that a message may hold, under the names that a model's card gives them.

// A system gives no media type for a format that it does not know, so a file's ending counts too.
export const KINDS = {
  image: { one: "an image", many: "images", endings: "png jpg jpeg webp gif bmp tif tiff avif heic heif ico pbm pgm ppm pnm tga" },
  video: { one: "a video", many: "videos", endings: "mp4 m4v mov webm mkv avi mpg mpeg ogv 3gp flv wmv" },
  audio: { one: "a recording", many: "recordings", endings: "wav mp3 m4a aac flac ogg oga opus weba aif aiff amr caf wma" },
};

const endingsOf = (kind) => KINDS[kind].endings.split(" ").map((ending) => `.${ending}`);
const either = new Intl.ListFormat("en", { type: "disjunction" });

/** Undefined if it is none of them. The ending comes first, since some systems call every ".ogg" a video. */
export function kindOf({ name, type }) {
  const kinds = Object.keys(KINDS);
  const byEnding = kinds.find((kind) => endingsOf(kind).some((ending) => name.toLowerCase().endsWith(ending)));
  return byEnding ?? kinds.find((kind) => type.startsWith(`${kind}/`));
}

/** For a file field's `accept`. */
export const patterns = (kinds) => kinds.flatMap((kind) => [`${kind}/*`, ...endingsOf(kind)]).join(",");

/** Such as "an image or a video". */
export const oneOf = (kinds) => either.format(kinds.map((kind) => KINDS[kind].one));

/** Such as "images or videos". */
export const anyOf = (kinds) => either.format([...new Set(kinds)].map((kind) => KINDS[kind].many));
