// Class name search.

const normalizeName = (name) =>
  name
    .normalize("NFC")
    .toLowerCase()
    .replace(/[\s_-]+/g, " ")
    .trim();

export const isSameName = (first, second) => first.trim().toLowerCase() === second.trim().toLowerCase();

/** Return the `names` that contain every word of `query`: word-prefix matches first, then by length and alphabet. */
export function searchNames(names, query) {
  const words = normalizeName(query).split(" ");
  const countInfixMatches = (name) => words.filter((word) => !` ${normalizeName(name)}`.includes(` ${word}`)).length;
  return names
    .filter((name) => words.every((word) => normalizeName(name).includes(word)))
    .sort((a, b) => countInfixMatches(a) - countInfixMatches(b) || a.length - b.length || a.localeCompare(b));
}

/** Return the `names` that match `pattern`, in which `*` is any text, in alphabetical order. */
export function matchPattern(names, pattern) {
  const segments = pattern.toLowerCase().split("*");
  const isMatch = (name) => {
    let offset = segments[0].length;
    for (const segment of segments.slice(1, -1)) {
      if ((offset = name.indexOf(segment, offset)) < 0) return false;
      offset += segment.length;
    }
    return name.startsWith(segments[0]) && name.slice(offset).endsWith(segments.at(-1));
  };
  return names.filter((name) => isMatch(name.toLowerCase())).sort();
}
