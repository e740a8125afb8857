// Every kind of kernel, forward and backward, compiled and run against the interpreter.
#include "tests/fuse/harness.h"

// Plain descent, so that the new weights show the gradients. Five examples in microbatches of two
// bring in padding, and positions that change from launch to launch.
#define TRAIN " train { batch = 5 steps = 1 optimizer = sgd() lr = 1 }"

static const double float32_tolerance = 2e-5, bf16_tolerance = 4e-2;

static void check_as(const char *model, const char *defines, Precision precision) {
  Options options = plain_options();
  options.microbatch = 2;
  options.precision = precision;
  Fused fused = fuse_model(model, defines, options);
  assert_matches_interpreter(&fused,
                             precision == PRECISION_FP32 ? float32_tolerance : bf16_tolerance);
  fused_free(&fused);
}

static void check(const char *model) {
  check_as(model, "", PRECISION_FP32);
}

static void elementwise_operations(void **state) {
  (void)state;
  check("dim n = 19 dim v = 7 model m { input x: [n] input i: [n] of v"
        " param w: [n] = uniform(0.5, 2) let y = x * w"
        " loss real = exp(-abs(y)) + log(w) * sqrt(w) - rsqrt(w + y * y) / (2 - tanh(y))"
        "   + sigmoid(y) * erf(y) + sin(y) * cos(y) + pow(w, x) + maximum(y, w) - minimum(y, -w)"
        "   - (y - (w - x)) + sign(y) * (y % 0.7) + y // 0.7 + dropout(y, 0.5)"
        " let k = floor(3 * x) - ceil(2 * x) * i + iota(n)"
        " loss whole = w * (k // 3 + k % -4 + k // (i - i) + abs(k) * sign(-k) + maximum(k, i)"
        "   - minimum(k, i) + (k == i) + (k != 2 && !(x < 0) || k <= 1) + (2147483647 + i > 0))"
        "}" TRAIN);
}

static void reductions_along_and_across_memory(void **state) {
  (void)state;
  check("dim a = 3 dim b = 70 dim c = 21 dim one = 1 model m { input x: [a, b, c, one]"
        " param w: [a, b, c] = normal(1) let y = x * w"
        " loss rows = sum(softmax(y, c) * x, c) + min(y, c)"
        " loss columns = max(y, b) * sum(y * y, b) + logsumexp(y, b)"
        " loss both = sum(softmax(y, (a, c)) * x, (a, c)) + sum(y, one)"
        " loss short = abs(sum(y, a) * sum(x, a))"
        " metric integers = max(floor(y), (b, c)) + min(floor(y), c) + sum(floor(y), b)"
        " metric nan = max(select(iota(c) == 9, log(-1 - y * y), y), c)"
        "}" TRAIN);
}

static void long_reductions_take_two_launches(void **state) {
  (void)state;
  check("dim long = 20011 dim few = 3 dim wide = 1100 dim tall = 131 model m { input x: []"
        " param w: [long, few] = normal(1) param u: [tall, wide] = normal(1)"
        " param t: [few, long] = normal(1)"
        " loss whole = x * sqrt(mean(w * w, (long, few))) + max(w, (long, few))"
        " loss columns = x * mean(sum(w * w, long), few) / long + mean(min(u * x, tall), wide)"
        " loss rows = mean(logsumexp(t * x, long), few) + mean(logsumexp(u, wide), tall)"
        "}" TRAIN);
}

// The last part of the rows is short, and one norm has two dimensions.
static void rows_with_sums_of_columns(void **state) {
  (void)state;
  Fused fused =
      fuse_model("dim n = 19 dim a = 5 dim b = 9 dim e = 40 model m { input x: [n, a, b]"
                 " let y = linear(layer_norm(x * (rms_norm(x, (a, b)) as \"first\"), (a, b)), (a, "
                 "b), e, bias = true) as \"in\""
                 " loss l = tanh(linear(layer_norm(y, e) as \"second\", e, (a, b)) as \"out\") * x"
                 "}" TRAIN,
                 "", plain_options());
  int kernels = 0;
  for (int first = 0; first < fused.module->nodes.count; first = kernel_end(fused.module, first))
    kernels += kernel_sums_columns_too(fused.module, first);
  assert_int_equal(kernels, 2);
  assert_matches_interpreter(&fused, float32_tolerance);
  fused_free(&fused);
}

// GCC 12 vectorises both of these wrongly unless the index is hidden from it.
static void lookups_by_a_comparison(void **state) {
  (void)state;
  check("dim n = 64 dim pair = 2 dim three = 3 model m { input x: [n]"
        " param w: [pair] = normal(1) param u: [three] = normal(1)"
        " loss compared = x * take(w, x > 0, pair)"
        " loss in_effect = mean(tanh(take(u * x[n = 0], 2 * iota(three) % 5 - 1, three)), three)"
        "}" TRAIN);
}

static void moves(void **state) {
  (void)state;
  check("dim n = 9 dim pair = 2 dim three = 3 dim ten = 10 model m { input x: [n, pair]"
        " param w: [n, pair] = normal(1) param square: [n, twin(n)] = normal(1)"
        " let y = x * w let turned = stack(pair, y[pair = 1], -y[pair = 0])"
        " loss turned = turned * x * y"
        " loss reduced = exp(sum(stack(three, y, 0.5, w * w), (three, pair)) / 9)"
        " loss long = iota(ten) * stack(ten, y, 1, w, x, 2, y * y, 3, 4, x + w, y[n = 3])"
        " loss renamed = square * rename(square * y, (n, twin(n)), (twin(n), n))"
        "}" TRAIN);
}

static void lookups_and_scans(void **state) {
  (void)state;
  check("dim n = 40 dim v = 11 dim e = 9 dim slots = 6 model m { input i: [n] of v input x: [n, e]"
        " param table: [v, e] = normal(1) param w: [n, e] = normal(1)"
        " let rows = take(table, 2 * i - 3, v) loss rows = rows * x * rows"
        " loss each = take(w * x, i, e) * take(iota(v) * 0.5, i, v)"
        " let sums = scatter_add(w * x, i - 2, n, slots) loss sums = sums * sums"
        " metric counts = scatter_add(i, i, n, v) * iota(v)"
        " loss running = x * cumsum(w * x, n) + cumsum(w, e) * cumsum(i, n)"
        "}" TRAIN);
}

static void top_k_by_rank_and_by_pick(void **state) {
  (void)state;
  check("dim n = 13 dim long = 200 dim k = 3"
        " fn awkward(x, d) { return select(iota(d) == 7, log(0 * x), select(iota(d) == 9, x,"
        "   log(-1 - x * x))) }"
        " fn picks(x, d) { return top_k(x, d, k) + top_k(floor(x), d, k)"
        "   + top_k(awkward(x, d), d, k)"
        "   + top_k(select(iota(d) == 9, log(-1 - x * x), -log(abs(iota(d) - 7))), d, k) }"
        " model m { input x: [n] input z: [long] param w: [k] = normal(1)"
        " loss ranked = w * picks(x, n) loss picked = w * picks(z, long)"
        "}" TRAIN);
}

static void sorts_and_scan_blocks(void **state) {
  (void)state;
  check("../tests/kernel_check/indexed");
}

static void matmuls_of_any_dimensions(void **state) {
  (void)state;
  check("dim a = 2 dim b = 3 dim c = 4 dim d = 5 dim e = 3 dim one = 1 model m {"
        " input x: [a, c, b, d] param w: [d, a, e, c] = normal(1) param u: [b, d, a] = normal(1)"
        " param v: [d] = normal(1) param o: [one, d] = normal(1)"
        " loss interleaved = tanh(dot(x, w, (c, d)))"
        " loss two_batches = tanh(dot(x, u, d))"
        " loss vectors = tanh(dot(x, v, d)) * dot(v, v, d) + dot(o, x, d) * dot(o, o, one)"
        " loss all_summed = dot(x, x * v, (d, b, a, c))"
        " loss views = tanh(dot(x[d = 1], w[c = 2], a)) + dot(x[b = 0], u[a = 1], d)"
        "}" TRAIN);
}

static void updates_in_place(void **state) {
  (void)state;
  check("dim n = 20 model m { input x: [n] param w: [n, twin(n)] = normal(1) loss l = tanh(w * x) }"
        " fn turn(w, g) { state before: [dims(w)] state turned: [dims(w)]"
        "   let other = rename(w, (n, twin(n)), (twin(n), n)) let old = before"
        "   before = w + turned turned = other * 2 + old"
        "   return other - g + w[n = 3] + 0.1 * dot(other, w[n = 1], twin(n)) }"
        " train { batch = 5 steps = 1 optimizer = turn() lr = 1 }");
}

static void factored_optimizer(void **state) {
  (void)state;
  check("dim a = 33 dim b = 40 model m { input x: [a] loss l = tanh(linear(x, a, b, bias = true)) }"
        " train { batch = 5 steps = 1 optimizer = adafactor() lr = 0.1 clip = 0.01 }");
}

static void gpt2_in_bf16(void **state) {
  (void)state;
  check_as("gpt2",
           "layers=1 vocab=37 context=9 embed=24 heads=3 batch=3 p_drop=0.1 optimizer=sgd()",
           PRECISION_BF16);
}

static void llama_in_tiles(void **state) {
  (void)state;
  Options options = plain_options();
  options.memory = 64 << 10;
  options.recompute = RECOMPUTE_FULL;
  Fused fused = fuse_model(
      "llama", "layers=2 vocab=301 seq=10 embed=12 hidden=20 kv_heads=2 freq=2 batch=2", options);
  int concats = 0;
  for (int id = 0; id < fused.module->nodes.count; id++)
    concats += fused.module->nodes.items[id]->op == OP_CONCAT;
  assert_true(concats > 0);
  assert_matches_interpreter(&fused, float32_tolerance);
  fused_free(&fused);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(elementwise_operations),
      cmocka_unit_test(reductions_along_and_across_memory),
      cmocka_unit_test(long_reductions_take_two_launches),
      cmocka_unit_test(rows_with_sums_of_columns),
      cmocka_unit_test(lookups_by_a_comparison),
      cmocka_unit_test(moves),
      cmocka_unit_test(lookups_and_scans),
      cmocka_unit_test(top_k_by_rank_and_by_pick),
      cmocka_unit_test(sorts_and_scan_blocks),
      cmocka_unit_test(matmuls_of_any_dimensions),
      cmocka_unit_test(updates_in_place),
      cmocka_unit_test(factored_optimizer),
      cmocka_unit_test(gpt2_in_bf16),
      cmocka_unit_test(llama_in_tiles),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
