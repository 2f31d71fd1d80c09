/**
 * The pause before a socket is dialled again. It doubles with each failure, and is cut by up to
 * half at random, so that a server doesn't get all its clients at once.
 */
export function backoffMs(failures: number, firstMs: number, longestMs: number): number {
  return Math.min(firstMs * 2 ** failures, longestMs) * (1 - Math.random() / 2);
}
