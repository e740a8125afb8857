// Stands in for a kernel of attention on tensor cores. It takes the same arguments and makes the
// same walk, but only counts the tiles.

// In the order of Count in attention_tiles.c.
template <typename Tiles, bool ROWS_ARE_KEYS, typename Shape, typename Real, typename A, typename B,
          typename W>
INLINE void count_tiles(int *count, Shape shape, Real valid_queries, A query_segments,
                        B key_segments, W workspace) {
  const auto mask = tensor_core::mask_of<Tiles, ROWS_ARE_KEYS>(
      shape, valid_queries(0), query_segments(0), key_segments(0), workspace(0));
  int loaded = 0, computed = 0;
  const auto load = [&](int, int) { loaded++; };
  mask.walk(mask.start(load), load, [&](int, int) { computed++; });
  count[0] = Tiles::rows;
  count[1] = Tiles::band;
  count[2] = Tiles::step;
  if (threadIdx.x == 0)
    atomicAdd(&count[3], loaded);
  if (threadIdx.x % 32 == 0)
    atomicAdd(&count[4], computed);
}

// Drops the matrices, which come before the segments.
template <typename Tiles, bool ROWS_ARE_KEYS, typename Shape, typename Real, typename Matrix,
          typename A, typename B, typename C, typename... Rest>
INLINE void count_tiles(int *count, Shape shape, Real valid_queries, Matrix, A a, B b, C c,
                        Rest... rest) {
  count_tiles<Tiles, ROWS_ARE_KEYS>(count, shape, valid_queries, a, b, c, rest...);
}

// The counts of a pass go to the start of one of its results.
#define COUNTER(name, rows_are_keys, result)                                                       \
  template <typename Tiles, typename... All> INLINE void name(All... all) {                        \
    count_tiles<Tiles, rows_are_keys>((int *)argument<result>(all...)(0).data, all...);            \
  }

namespace tile_counts {
template <int N, typename First, typename... Rest> INLINE auto argument(First first, Rest... rest) {
  if constexpr (N == 0)
    return first;
  else
    return argument<N - 1>(rest...);
}
using tensor_core::find_segment_ranges;
using tensor_core::Tiling;
COUNTER(forward, false, 5)
COUNTER(query_gradient, false, 8)
COUNTER(key_gradients, true, 6)
} // namespace tile_counts
