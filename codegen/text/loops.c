// What the loops of generated CPU kernels use.
INLINE i64 min_i64(i64 a, i64 b) {
  return a < b ? a : b;
}

// Runs those of the items [begin, end) that belong to `count` members of a multi-tensor kernel,
// which have `arity` arguments and `items` items each.
INLINE void run_members(void (*member)(const MlcValue *, i64, i64), const MlcValue *arguments,
                        int arity, int count, i64 items, i64 begin, i64 end) {
  for (i64 at = begin > 0 ? begin : 0; at < min_i64(end, count * items); at += items - at % items)
    member(arguments + at / items * arity, at % items, min_i64(end - at / items * items, items));
}

// OpenMP's own maximum and minimum lose a NaN, and its sum of integers may not overflow.
// clang-format off
#pragma omp declare reduction(maximum_f32 : float : omp_out = maximum_f32(omp_out, omp_in)) initializer(omp_priv = -INFINITY)
#pragma omp declare reduction(minimum_f32 : float : omp_out = minimum_f32(omp_out, omp_in)) initializer(omp_priv = INFINITY)
#pragma omp declare reduction(maximum_i32 : int : omp_out = maximum_i32(omp_out, omp_in)) initializer(omp_priv = -2147483647 - 1)
#pragma omp declare reduction(minimum_i32 : int : omp_out = minimum_i32(omp_out, omp_in)) initializer(omp_priv = 2147483647)
#pragma omp declare reduction(add_i32 : int : omp_out = add_i32(omp_out, omp_in)) initializer(omp_priv = 0)
// clang-format on
