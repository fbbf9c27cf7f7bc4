export type Timer = ReturnType<typeof setTimeout>;

const TIME_OUT_SLICES = 5;

/** Runs `work` after a delay, unless the process has nothing else to stay alive for. */
export function inBackground(delayMs: number, work: () => void): Timer {
  const timer = setTimeout(work, delayMs);
  (timer as unknown as { unref?: () => void }).unref?.();
  return timer;
}

/**
 * Calls `expire` after `timeoutMs`, and returns the function that prevents that.
 *
 * The time passes in slices. A blocked event loop uses up only one, so it can't expire a call whose
 * reply is waiting to be read.
 */
export function startTimeOut(timeoutMs: number, expire: () => void): () => void {
  let left = TIME_OUT_SLICES;
  const tick = (): void => {
    if (--left) timer = setTimeout(tick, timeoutMs / TIME_OUT_SLICES);
    else expire();
  };
  let timer = setTimeout(tick, timeoutMs / TIME_OUT_SLICES);
  return () => {
    clearTimeout(timer);
  };
}

// Many calls may share a signal, and Node warns when one has more than ten listeners.
const waitingOn = new WeakMap<AbortSignal, Set<(reason: unknown) => void>>();

/** Rejects with the signal's reason as soon as it aborts. The work itself goes on. */
export function unlessAborted<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  if (!signal) return work;
  const waiting = waitingOn.get(signal) ?? watch(signal);
  return new Promise((resolve, reject) => {
    if (signal.aborted) reject(signal.reason as Error);
    waiting.add(reject);
    void work.then(resolve, reject).finally(() => waiting.delete(reject));
  });
}

function watch(signal: AbortSignal): Set<(reason: unknown) => void> {
  const waiting = new Set<(reason: unknown) => void>();
  waitingOn.set(signal, waiting);
  signal.addEventListener("abort", () => {
    for (const reject of waiting) reject(signal.reason);
  });
  return waiting;
}

export async function sleep(delayMs: number, signal: AbortSignal | undefined): Promise<void> {
  let timer: Timer | undefined;
  try {
    await unlessAborted(new Promise((wake) => (timer = setTimeout(wake, delayMs))), signal);
  } finally {
    clearTimeout(timer);
  }
}
