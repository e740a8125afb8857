// A stable merge sort of rows, for scatter_add and top_k. An entry has a key in its high word and
// the key's position in its low one, so no two are equal, and the earlier of equal keys goes first.

typedef enum { RISING_I32, FALLING_I32, FALLING_F32 } SortOrder;

#define NO_ENTRY (~0ULL) // follows every entry

// In falling order NaN is first, and the two zeros are equal.
INLINE u64 sort_entry(u32 bits, SortOrder order, i64 position) {
  u32 key = order == RISING_I32 ? bits : bits ^ 0x7FFFFFFFU;
  if (order == FALLING_F32) {
    const u32 magnitude = bits & 0x7FFFFFFFU;
    key = bits >> 31 ? 0x80000000U + magnitude : 0x80000000U - magnitude;
    key = magnitude > 0x7F800000U ? 0 : key;
  }
  return (u64)key << 32 | (u64)position;
}

// A row of `length` keys lies in sorted runs, each of which has the first `kept` of `span` keys.
typedef struct {
  i64 length, span, kept;
} Runs;

INLINE i64 run_entries(Runs runs, i64 run) {
  const i64 left = runs.length - run * runs.span;
  return left < 0 ? 0 : left < runs.kept ? left : runs.kept;
}

INLINE i64 runs_in_row(Runs runs) {
  return (runs.length + runs.span - 1) / runs.span;
}

INLINE i64 run_start(Runs runs, i64 row, i64 run) {
  const i64 last = runs_in_row(runs) - 1;
  return row * (last * runs.kept + run_entries(runs, last)) + run * runs.kept;
}

// Writes the entries [first, end) of the merger of a and b. It starts by bisecting for how many of
// those before come from a.
INLINE void merge_entries(const u64 *a, i64 a_count, const u64 *b, i64 b_count, u64 *to, i64 first,
                          i64 end) {
  i64 i = first > b_count ? first - b_count : 0;
  for (i64 maximum = first < a_count ? first : a_count; i < maximum;) {
    const i64 middle = (i + maximum) / 2;
    if (a[middle] < b[first - 1 - middle])
      i = middle + 1;
    else
      maximum = middle;
  }
  for (i64 at = first; at < end; at++) {
    const u64 x = i < a_count ? a[i] : NO_ENTRY, y = at - i < b_count ? b[at - i] : NO_ENTRY;
    to[at] = x < y ? x : y;
    i += x < y;
  }
}

// Each run of `out` merges two of `in`, and is written in pieces that can go in any order.
INLINE void merge_piece(const u64 *from, Runs in, u64 *to, Runs out, i64 piece, int length) {
  const i64 pieces = (out.kept + length - 1) / length, first = piece % pieces * length;
  const i64 row = piece / pieces / runs_in_row(out), run = piece / pieces % runs_in_row(out);
  const i64 count = run_entries(out, run), a_count = run_entries(in, 2 * run);
  const u64 *a = from + run_start(in, row, 2 * run);
  if (first < count)
    merge_entries(a, a_count, a + a_count, run_entries(in, 2 * run + 1),
                  to + run_start(out, row, run), first,
                  first + length < count ? first + length : count);
}
