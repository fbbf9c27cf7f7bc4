/** Remembers up to `size` results of `compute`, and starts again when it is full. */
export function cached<T>(size: number, compute: (text: string) => T): (text: string) => T {
  const results = new Map<string, T>();
  return (text) => {
    let result = results.get(text);
    if (result === undefined) {
      if (results.size >= size) results.clear();
      results.set(text, (result = compute(text)));
    }
    return result;
  };
}
