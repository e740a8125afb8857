#include "tests/ir_tools/support.h"

#include <stdlib.h>
#include <string.h>

#include "frontend/frontend.h"
#include "plan/module.h"

FILE *capture_open(Capture *capture) {
  capture->file = open_memstream(&capture->text, &capture->length);
  assert_non_null(capture->file);
  return capture->file;
}

const char *capture_close(Capture *capture, Arena *arena) {
  fclose(capture->file);
  const char *text = arena_strdup(arena, capture->text);
  free(capture->text);
  return text;
}

void assert_contains(const char *text, const char *part) {
  if (!strstr(text, part))
    fail_msg("expected \"%s\" in:\n%s", part, text);
}

const char *replaced(const char *text, const char *old, const char *replacement, Arena *arena) {
  assert_contains(text, old);
  const char *place = strstr(text, old);
  return arena_printf(arena, "%.*s%s%s", (int)(place - text), text, replacement,
                      place + strlen(old));
}

const char *printed(const Module *module, Arena *arena) {
  Capture out;
  module_print(module, capture_open(&out));
  return capture_close(&out, arena);
}

Module *parse_valid(const char *text) {
  Module *module = module_parse(text, "test.ir", stderr);
  assert_non_null(module);
  assert_true(module_verify(module, stderr));
  return module;
}

Module *elaborate_text(const char *text, const Options *options) {
  Module *module = frontend_elaborate(&(ModelRequest){"test.dsl", text, NULL, 0}, stderr, NULL);
  assert_non_null(module);
  module_set_options(module, options);
  return module;
}

const char sample_text[] =
    "module sample form local\n"
    "train steps 7 seed 18446744073709551615 clip 0.5\n"
    "options dp 1 tp 2 pp 2 cp 1 ep 1 zero 1 microbatch 2 schedule gpipe precision fp32 recompute "
    "none memory 4096"
    " shard tp \"n\"\n"
    "mesh micro 2 dp 1 ep 1 cp 1 tp 2 tp_inner 1\n"
    "\n"
    "dim batch = 4\n"
    "dim n = 5 padded 6\n"
    "dim k = 4\n"
    "dim k' = 4\n"
    "alias k' for k\n"
    "\n"
    "init, stage 0:\n"
    "  %w = param \"w\" stored (2) : f32[n@tp, k]  # model.dsl:3\n"
    "  %w~2 = random over (n, k) key 0x00000000000000ff : f32[n@tp, k]\n"
    "  %w~3 = initialize %w, %w~2 : f32[n@tp, k]\n"
    "\n"
    "prologue, stage 0:\n"
    "  %i = iota along n : i32[n@tp]\n"
    "  %real = lt %i, 5 : bool[n@tp]\n"
    "  %kept = select %real, %w, 0.0 : f32[n@tp, k]\n"
    "\n"
    "forward, stage 0:\n"
    "  %x = input \"x\" : f32[batch@micro, n@tp]\n"
    "  %masked = select %real, %x, 0.0 : f32[batch@micro, n@tp]\n"
    "  %h = dot %masked, %kept over n : f32[batch@micro, k] partial sum(n)@tp\n"
    "  %part = reduce_scatter %h across @tp : f32[batch@micro, k@tp]\n"
    "  %sent = send %part : f32[batch@micro, k@tp]\n"
    "\n"
    "forward, stage 1:\n"
    "  %got = receive %sent : f32[batch@micro, k@tp]\n"
    "  %all = all_gather %got across @tp : f32[batch@micro, k] recomputed\n"
    "  %a = narrow %all along k : f32[batch@micro, k{0:1}]\n"
    "  %b = narrow %all along k : f32[batch@micro, k{1:4}]\n"
    "  %c = tanh %b : f32[batch@micro, k{1:4}]\n"
    "  %joined = concat %a, %c along k : f32[batch@micro, k]\n"
    "  %terms = sum %joined over (batch, k) : f32[] partial sum(batch)@micro\n"
    "  %total = accumulate %terms : f32[]\n"
    "\n"
    "epilogue, stage 1:\n"
    "  %1 = report %total as total : f32[]\n"
    "\n"
    "epilogue, stage 0:\n"
    "  %next = mul %w, 0.5 : f32[n@tp, k] for %h\n"
    "  %2 = update %w, %next : f32[n@tp, k]\n";
