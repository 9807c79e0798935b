"use strict";
// The axes of a chart. A scale has `at`, from a value to a share of the axis; and `ticks`.

const LARGEST = 1e300; // An axis needs room beyond its values.

function extent(arrays, isLog) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) for (const x of values ?? []) if (!isLog || x > 0) [low, high] = [Math.min(low, x), Math.max(high, x)];
  return low > high ? [1, 1] : [low, high];
}

// Round values, with as many digits as it takes to tell them apart.
function evenTicks(low, high, most, { isShare, isWhole }) {
  const rough = Math.max(high / most - low / most, isWhole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((size) => size * power >= rough) ?? 10);
  const largest = Math.max(Math.abs(low), Math.abs(high));
  const digits = Math.min(Math.max(Math.floor(Math.log10(largest)) - Math.floor(Math.log10(step)) + 1, 1), 15);
  const notation = isShare ? "standard" : largest < 1e-3 || largest >= 1e12 ? "scientific" : step >= 1e4 ? "compact" : "standard";
  const { format } = new Intl.NumberFormat("en", { notation, maximumSignificantDigits: digits, style: isShare ? "percent" : "decimal" });
  const values = Array.from({ length: most + 1 }, (_, n) => (Math.ceil(low / step) + n) * step + 0);
  return values.filter((x) => x <= high + step / 1e6).map((x) => [x, x ? format(x).replace("E", "e") : isShare ? "0%" : "0"]);
}

function logTicks(low, high, most) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const powers = Math.log10(high) - Math.log10(low);
  const every = Math.ceil(powers / most);
  const found = [];
  for (let power = Math.ceil(first / every) * every; power <= last; power += every) {
    for (const lead of 3 * powers <= most + 1 ? [1, 2, 5] : [1]) found.push(Number(`${lead}e${power}`));
  }
  return found.filter((x) => low <= x && x <= high).map((x) => [x, x < 1e-3 || x >= 1e6 ? x.toExponential() : x.toLocaleString("en")]);
}

// `room` is the share of the range that is left free at each end.
function scale([low, high], most, { isLog = false, room = 0, fromZero = false, ...form } = {}) {
  const [inward, outward] = isLog ? [Math.log10, (x) => 10 ** x] : [(x) => x, (x) => x];
  [low, high] = [low, high].map((x) => Math.min(Math.max(x, -LARGEST), LARGEST));
  // A constant gets a range of its own size, so that a rate of 0.001 does not look like 0.
  if (high - low <= 1e-12 * Math.abs(high)) {
    const reach = form.isWhole ? 1 : Math.abs(high) / 5 || 1;
    [low, high] = [low - reach, high + reach];
  }
  const spare = room * inward(high) - room * inward(low);
  const start = fromZero && !isLog && low >= 0 ? 0 : Math.max(inward(low) - spare, isLog ? -320 : -Infinity);
  const end = Math.min(inward(high) + spare, inward(10 * LARGEST));
  [low, high] = [outward(start), outward(end)];
  const ticks = isLog && high > 5 * low ? logTicks(low, high, most) : evenTicks(low, high, most, form);
  return {
    at: (x) => (inward(x) / 2 - start / 2) / (end / 2 - start / 2),
    valueAt: (share) => outward(start + share * (end - start)),
    ticks: ticks.filter(([x]) => !form.isShare || x >= 0),
  };
}
