// Choices to put to the service, one after another.

const MOST_SUBSETS = 32;

/** The subsets that are not empty, from the smallest up. If there are too many, the first few and the whole set. */
export function subsets(items) {
  const found = [[]];
  for (const places of found) {
    for (let next = (places.at(-1) ?? -1) + 1; next < items.length && found.length < MOST_SUBSETS; next++) {
      found.push([...places, next]);
    }
  }
  if (found.at(-1).length < items.length) found.push([...items.keys()]);
  return found.slice(1).map((places) => places.map((place) => items[place]));
}
