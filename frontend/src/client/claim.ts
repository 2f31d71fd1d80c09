/** Whose a token says it is. That tells two users apart while the server, which knows, is away. */

/** Undefined for any token but a JWT with a subject. */
export function subject(token: string): string | undefined {
  try {
    const claims = (token.split(".")[1] ?? "").replaceAll("-", "+").replaceAll("_", "/");
    const { sub, tenant } = JSON.parse(atob(claims));
    return sub === undefined ? undefined : JSON.stringify([tenant, sub]);
  } catch {
    return undefined;
  }
}

/** A checksum, which may be stored. Only one that `isSubject` stays the same with a fresh token. */
export interface Claim {
  readonly sum: number;
  readonly isSubject: boolean;
}

export function claimOf(token: string): Claim {
  const named = subject(token);
  const fnv = (sum: number, each: string) => Math.imul(sum ^ each.charCodeAt(0), 16777619);
  return { sum: (named ?? token).split("").reduce(fnv, 2166136261), isSubject: Boolean(named) };
}
