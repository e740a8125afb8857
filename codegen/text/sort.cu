// A block sorts SLOTS / SPAN runs of keys in shared memory, by a bitonic network. Each of its
// threads has two slots.
template <int SLOTS, int SPAN>
INLINE void sort_runs(const u32 *keys, SortOrder order, u64 *to, Runs out, i64 rows) {
  __shared__ u64 entries[SLOTS];
  const i64 first = (i64)blockIdx.x * (SLOTS / SPAN), in_row = runs_in_row(out);
  UNROLL
  for (int half = 0; half < 2; half++) {
    const u32 slot = half * (SLOTS / 2) + threadIdx.x;
    const i64 number = first + slot / SPAN, row = number / in_row;
    const i64 position = number % in_row * SPAN + slot % SPAN;
    entries[slot] = row < rows && position < out.length
                        ? sort_entry(keys[row * out.length + position], order, position)
                        : NO_ENTRY;
  }
  for (u32 size = 2; size <= SPAN; size *= 2) {
    for (u32 distance = size / 2; distance > 0; distance /= 2) {
      // The first step mirrors the upper half, so that every exchange puts the lesser entry first.
      const u32 low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
      const u32 high = low ^ (2 * distance == size ? size - 1 : distance);
      __syncthreads();
      const u64 a = entries[low], b = entries[high];
      if (b < a) {
        entries[low] = b;
        entries[high] = a;
      }
    }
  }
  __syncthreads();
  UNROLL
  for (int half = 0; half < 2; half++) {
    const u32 slot = half * (SLOTS / 2) + threadIdx.x;
    const i64 number = first + slot / SPAN, row = number / in_row, run = number % in_row;
    if (row < rows && slot % SPAN < run_entries(out, run))
      to[run_start(out, row, run) + slot % SPAN] = entries[slot];
  }
}
