// Display formats for counts, times and server messages.

const COMMAND_LINE_REFERENCE = /(^|[\s(`])--[a-z]|`rtiod |\$[A-Z]+/;
const dateTimeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const formatCount = (count, singular, plural = `${singular}s`) => `${count} ${count === 1 ? singular : plural}`;

export const formatScore = (score) => `${Math.round(100 * score)}%`;

export const formatNames = (names, maxCount) =>
  names.slice(0, maxCount).join(", ") + (names.length > maxCount ? ` and ${names.length - maxCount} more` : "");

export const formatDateTime = (unixSeconds) => dateTimeFormat.format(1000 * unixSeconds);

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

export const formatVideoPosition = (seconds) =>
  `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(2).padStart(5, "0")}`;

/** Remove the clauses of a "cause; remedy" message that apply only to the command line. */
export function formatMessage(message) {
  if (!message) return "";
  const clauses = message.split("; ").flatMap((clause, index) => {
    const alternatives = clause.split(", or ");
    const applicable = alternatives.filter((alternative) => !COMMAND_LINE_REFERENCE.test(alternative));
    if (applicable.length) return applicable.join(", or ");
    return index === 0 ? clause : [];
  });
  return clauses.join("; ");
}
