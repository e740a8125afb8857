// Sorts one run of keys by merging, back and forth between the halves of `scratch`, which has room
// for two spans.
INLINE void sort_run(const void *keys, SortOrder order, u64 *to, Runs out, i64 number,
                     u64 *scratch) {
  const i64 row = number / runs_in_row(out), run = number % runs_in_row(out);
  const i64 start = run * out.span, count = min_i64(out.span, out.length - start);
  u64 *from = scratch, *next = scratch + out.span;
  for (i64 i = 0; i < count; i++) {
    u32 bits;
    __builtin_memcpy(&bits, (const u32 *)keys + row * out.length + start + i, sizeof bits);
    from[i] = sort_entry(bits, order, start + i);
  }
  for (i64 span = 1; span < count; span *= 2) {
    for (i64 i = 0; i < count; i += 2 * span) {
      const i64 middle = min_i64(i + span, count), end = min_i64(middle + span, count);
      merge_entries(from + i, middle - i, from + middle, end - middle, next + i, 0,
                    min_i64(end - i, out.kept));
    }
    u64 *const merged = next;
    next = from;
    from = merged;
  }
  __builtin_memcpy(to + run_start(out, row, run), from, sizeof *to * (u64)run_entries(out, run));
}
