// Answers the server's routes from the data inside a one-file report, which has no server.
//
// The report stores a limited set of answers, which report/packing.py has compressed. A request for
// other steps, or for fewer buckets, is answered by cutting and merging the buckets of a stored
// one.

const LEFT_OUT = "This was left out to keep the report small. `layerscope ui` shows all of the run.";
const DEFAULT_WIDTH = 1000;
// What tells one stored answer from another, apart from the steps that it covers.
const KEYS = {
  run: [],
  findings: [],
  divergence: ["other"],
  tag: ["tag"],
  scalars: ["name", "tag", "value"],
  heatmap: ["kind", "stat", "tag", "value"],
  signal: ["name", "layer", "tag", "value"],
  series: ["kind", "name", "stat", "tag", "value"],
  distribution: ["kind", "name", "tag", "value"],
  tensor: ["kind", "name", "step"],
};

/** Unpack a report's index, and return `{get}`, which answers a route as the server would. */
export async function open(payload) {
  const { runs, entries } = await unpack(payload.index);
  const byKey = new Map();
  entries.forEach((entry, place) => {
    const key = keyOf(entry.route, entry);
    if (!byKey.has(key)) byKey.set(key, []);
    byKey.get(key).push({ ...entry, text: payload.pieces[place] });
  });
  const stored = (route, params) => byKey.get(keyOf(route, params)) ?? [];
  const load = (entry) => (entry.loaded ??= unpack(entry.text));

  async function get(path, params = {}) {
    const route = path.split("/").pop();
    if (route === "runs") return runs;
    const run = runs.runs.find(({ id }) => id === params.run);
    if (!run) throw new Error(`This report has no run named ${JSON.stringify(params.run)}.`);
    const candidates = stored(route, params);
    if (!(route in OVER_STEPS)) {
      if (!candidates.length) throw new Error(LEFT_OUT);
      const answer = await load(candidates[0]);
      if (answer.error) throw new Error(answer.error);
      return route === "tensor" ? picture(answer, params) : answer;
    }
    const wanted = span(run, params);
    // A curve can also come from its row of a heatmap.
    const usable = route === "series" ? [...candidates, ...stored("heatmap", params)] : candidates;
    const entry = finest(usable, wanted);
    if (!entry) throw new Error(LEFT_OUT);
    const answer = await load(entry);
    const piece = entry.route === route ? answer : rowOf(answer, params);
    return OVER_STEPS[route](piece, regroup(piece.buckets, wanted), params);
  }
  return { get };
}

/** Return the key under which a route's stored answers for these parameters are found. */
function keyOf(route, params) {
  // An empty layer is the model itself, which differs from no layer.
  const text = (key) => (key === "layer" ? params.layer : String(params[key] ?? ""));
  const field = (key) => (key === "value" && !params.tag ? "" : text(key));
  return JSON.stringify([route, params.run, ...(KEYS[route] ?? []).map(field)]);
}

/** Return the steps and the number of buckets that a request asks for, within the run. */
function span(run, params) {
  const number = (value, otherwise) => (value == null || value === "" ? otherwise : Number(value));
  const [start, end] = [run.first_step ?? 0, run.last_step ?? 0];
  const first = clamp(number(params.first, start), start, end);
  const last = clamp(number(params.last, end), start, end);
  if (!(first <= last)) throw new Error("The first step must not come after the last.");
  return { first, last, end, width: Math.max(1, number(params.width, DEFAULT_WIDTH)) };
}

/**
 * Return the stored answer with the narrowest buckets that covers the steps. An entry without
 * `first` and `last` covers the whole run.
 */
function finest(entries, { first, last }) {
  const covering = entries.filter((e) => (e.first ?? first) <= first && last <= (e.last ?? last));
  return covering.sort((a, b) => a.stride - b.stride)[0];
}

/**
 * Return the `buckets` that the server would cut for a request, and for each of them as `groups`
 * the range `[from, to]` of stored buckets that it merges.
 */
function regroup(stored, { first, last, width, end }) {
  let { stride } = stored;
  while (Math.floor(last / stride) - Math.floor(first / stride) >= width) stride *= 2;
  const starts = [];
  for (let start = first - (first % stride); start <= last; start += stride) starts.push(start);
  const place = (step) => clamp((step - stored.first) / stored.stride, 0, stored.size);
  return {
    buckets: { first: starts[0], last: Math.min(starts.at(-1) + stride - 1, end), stride, starts },
    groups: starts.map((start) => [place(start), place(start + stride)]),
  };
}

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const lowest = (values) => values.reduce((a, b) => (b < a || Number.isNaN(a) ? b : a), NaN);
const highest = (values) => values.reduce((a, b) => (b > a || Number.isNaN(a) ? b : a), NaN);
const any = (values) => Number(values.includes(1));

function average(values) {
  const known = values.filter((value) => !Number.isNaN(value));
  return known.reduce((a, b) => a + b, 0) / known.length;
}

/** Reduce each group of stored values to one. */
function reduced(values, groups, reduce) {
  return groups.map(([from, to]) => reduce(values.subarray(from, to)));
}

/** Reduce each group of stored values to one, with null for NaN as in the server's JSON. */
function listed(values, groups, reduce) {
  return reduced(values, groups, reduce).map((value) => (Number.isNaN(value) ? null : value));
}

function row(values, index, length) {
  return values.subarray(index * length, (index + 1) * length);
}

/** Return one tensor's row of a stored heatmap, as a curve. */
function rowOf(heatmap, { kind, name }) {
  const index = heatmap.names.indexOf(name);
  if (index < 0) throw new Error(`The run has no ${kind} named ${JSON.stringify(name)}.`);
  const [lo, hi, bad] = [heatmap.lo, heatmap.hi, heatmap.bad].map((values) =>
    row(values, index, heatmap.buckets.size),
  );
  // A heatmap keeps no mean, so the line runs midway between the extremes.
  const mean = lo.map((low, i) => low / 2 + hi[i] / 2);
  return { buckets: heatmap.buckets, lo, hi, mean, bad };
}

function curve(piece, { buckets, groups }) {
  return {
    buckets,
    lo: listed(piece.lo, groups, lowest),
    hi: listed(piece.hi, groups, highest),
    mean: listed(piece.mean, groups, average),
    bad: reduced(piece.bad, groups, any),
  };
}

function heatmap(piece, { buckets, groups }, { layer }) {
  const outer = layer?.replace(/[./]+$/, "");
  const inside = (path) => !layer || [".", "/"].some((mark) => (path + mark).startsWith(outer + mark));
  const rows = piece.layers.flatMap((path, index) => (inside(path) ? [index] : []));
  const cells = (values, Type, reduce) => {
    const all = new Type(rows.length * groups.length);
    rows.forEach((index, place) => {
      const line = row(values, index, piece.buckets.size);
      all.set(reduced(line, groups, reduce), place * groups.length);
    });
    return toBase64(all);
  };
  return {
    buckets,
    names: rows.map((index) => piece.names[index]),
    layers: rows.map((index) => piece.layers[index]),
    lo: cells(piece.lo, Float32Array, lowest),
    hi: cells(piece.hi, Float32Array, highest),
    bad: cells(piece.bad, Uint8Array, any),
  };
}

function distribution(piece, { buckets, groups }) {
  const bins = Array.from({ length: Math.max(piece.edges.length - 1, 0) }, (_, bin) =>
    row(piece.counts, bin, piece.buckets.size),
  );
  // Buckets that were not recorded have no shares, and must not thin out their neighbours'.
  const shares = ([from, to]) => {
    const sums = bins.map((bin) => bin.subarray(from, to).reduce((a, b) => a + (b || 0), 0));
    const total = sums.reduce((a, b) => a + b, 0);
    return sums.map((sum) => (total ? sum / total : 0));
  };
  const bands = Object.entries(piece.percentiles);
  return {
    buckets,
    min: listed(piece.min, groups, lowest),
    max: listed(piece.max, groups, highest),
    percentiles: Object.fromEntries(bands.map(([p, band]) => [p, listed(band, groups, average)])),
    edges: piece.edges,
    counts: groups.map(shares),
    bad: reduced(piece.bad, groups, any),
  };
}

const signal = (piece, regrouped) => heatmap(piece, regrouped, {});

const OVER_STEPS = { scalars: curve, series: curve, heatmap, signal, distribution };

/** Return a tensor's stored picture. No other slice of the tensor is available. */
function picture(piece, { index }) {
  if (index && index.replaceAll(" ", "") !== piece.index) {
    throw new Error("A report holds one picture of each tensor. `layerscope ui` shows any slice.");
  }
  return { ...piece, values: toBase64(piece.values) };
}

/** Decompress a stored answer, and decode its arrays. */
async function unpack(text) {
  const zipped = new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
  const stream = zipped.stream().pipeThrough(new DecompressionStream("gzip"));
  const buffer = await new Response(stream).arrayBuffer();
  const length = new DataView(buffer).getUint32(0, true);
  const header = new TextDecoder().decode(new Uint8Array(buffer, 4, length));
  const body = new Uint8Array(buffer, 4 + length);
  return JSON.parse(header, (_, value) =>
    Array.isArray(value?.$floats) ? decode(body, ...value.$floats) : value,
  );
}

/** Decode one array of floats. This reverses `_encode` in report/packing.py. */
function decode(body, offset, count, dropped) {
  const bits = new Uint32Array(count);
  let sum = 0;
  for (let i = 0; i < count; i++) {
    let zigzag = 0;
    for (let plane = 0; plane < 4; plane++) {
      zigzag |= body[offset + plane * count + i] << (8 * plane);
    }
    sum = (sum + ((zigzag >>> 1) ^ -(zigzag & 1))) | 0;
    bits[i] = sum << dropped;
  }
  return new Float32Array(bits.buffer);
}

function toBase64(array) {
  const bytes = new Uint8Array(array.buffer);
  const parts = [];
  // In parts, since a call takes only so many arguments.
  for (let i = 0; i < bytes.length; i += 0x8000) {
    parts.push(String.fromCharCode.apply(null, bytes.subarray(i, i + 0x8000)));
  }
  return btoa(parts.join(""));
}
