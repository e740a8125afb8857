// `mlc import`: prints a model file for a Hugging Face folder.
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/import/families.h"
#include "frontend/frontend.h"

enum { DEFAULT_BATCH = 16 };

static const char *const model_types[] = {
    [FAMILY_GPT2] = "gpt2",   [FAMILY_LLAMA] = "llama", [FAMILY_MISTRAL] = "mistral",
    [FAMILY_QWEN2] = "qwen2", [FAMILY_QWEN3] = "qwen3",
};

static void check_architectures(Config *config) {
  const json_t *names = config_find(config, "architectures");
  bool predicts_tokens = !config_has(config, "architectures");
  for (size_t i = 0; i < json_array_size(names); i++) {
    const char *name = json_string_value(json_array_get(names, i));
    predicts_tokens |= name && (strstr(name, "ForCausalLM") || strstr(name, "LMHeadModel") ||
                                strcmp(name, "GPT2Model") == 0);
  }
  if (!predicts_tokens)
    config_refuse(config, "architectures", "mlc imports only models that predict the next token");
}

// Settings that any family may have, and that change what the model computes.
static void refuse_variants(Config *config) {
  static const struct {
    const char *key, *reason;
  } variants[] = {
      {"quantization_config", "mlc cannot train quantized weights; import the original model"},
      {"auto_map", "the model brings its own Python code; remove this if it needs none"},
      {"per_layer_config", "mlc imports only models whose layers are alike"},
      {"pruned_heads", "mlc imports only models that have all their heads"},
  };
  for (int i = 0; i < COUNT_OF(variants); i++)
    if (config_has(config, variants[i].key))
      config_refuse(config, variants[i].key, "%s", variants[i].reason);
  if (!config_flag(config, "is_causal", true))
    config_refuse(config, "is_causal", "mlc imports only models that predict the next token");
  check_architectures(config);
}

static void describe_model(Config *config, Template *model) {
  int family = config_choice(config, "model_type", -1, model_types, COUNT_OF(model_types));
  if (family < 0) {
    config_refuse(config, "model_type", "this is not the config of a transformers model");
    return;
  }
  refuse_variants(config);
  template_set(model, "family", model_types[family]);
  template_set_float(model, "init_std", config_float(config, "initializer_range", 0.02, 0, 1e3));
  if (family == FAMILY_GPT2)
    describe_gpt2(config, model);
  else
    describe_llama(config, family, model);
}

static void describe_task(const CommandLine *line, Template *model) {
  const char *task = line->task ? line->task : "text";
  template_set_if(model, task, true);
  if (strcmp(task, "documents") == 0 || strcmp(task, "conversations") == 0)
    template_set(model, "packed", task);
  template_set(model, "loss", strcmp(task, "documents") == 0 ? "next_token" : "answer");
  template_set_integer(model, "batch", line->batch ? line->batch : DEFAULT_BATCH);
  if (line->seq)
    template_set_integer(model, "seq", line->seq);
  if (line->lora)
    template_set_integer(model, "lora", line->lora);
  if (strcmp(task, "preferences") == 0)
    template_set(model, "lr", line->lora ? "1e-5" : "1e-6");
  else
    template_set(model, "lr", line->lora ? "2e-4" : "5e-5");
}

static const char *model_text(const Template *model) {
  char *text = NULL;
  size_t size = 0;
  FILE *out = open_text(&text, &size);
  template_print(model, out);
  fclose(out);
  const char *copy = arena_strdup(model->arena, text);
  free(text);
  return copy;
}

// The file holds the checksums of its own functions, so it is printed twice.
static bool describe_checksums(Template *model) {
  template_set(model, "checksums", "");
  ModelRequest draft = {.path = "<import>", .text = model_text(model)};
  const char *checksums = frontend_checksums(&draft, "logits", model->arena, stderr);
  template_set(model, "checksums", checksums);
  return checksums;
}

const char *import_model(const CommandLine *line, Arena *arena) {
  Template model = {.arena = arena};
  Config config;
  bool ok = config_open(&config, line->input, arena);
  if (ok)
    describe_model(&config, &model);
  describe_task(line, &model);
  ok = ok && !config.failed && describe_checksums(&model);
  json_decref(config.root);
  return ok ? model_text(&model) : NULL;
}

int command_import(const CommandLine *line) {
  Arena arena = {0};
  const char *text = import_model(line, &arena);
  int status = text ? STATUS_OK : STATUS_FAILED;
  if (text)
    fputs(text, stdout);
  arena_free(&arena);
  return status;
}
