// The settings that every family has.
#include "cli/import/families.h"

#include <string.h>

enum { LONGEST_DEFAULT_SEQ = 1024 };

void describe_context(Template *model, int64_t positions) {
  template_set_integer(model, "context", positions);
  template_set_integer(model, "seq",
                       positions < LONGEST_DEFAULT_SEQ ? positions : LONGEST_DEFAULT_SEQ);
}

void describe_activation(Config *config, const char *key, const char *fallback, Template *model) {
  static const struct {
    const char *name, *function;
  } activations[] = {
      {"silu", "silu"},          {"swish", "silu"},          {"gelu", "gelu"},
      {"gelu_new", "gelu_tanh"}, {"gelu_fast", "gelu_tanh"}, {"gelu_pytorch_tanh", "gelu_tanh"},
      {"relu", "relu"},          {"tanh", "tanh"},
  };
  const char *names[COUNT_OF(activations)];
  int usual = 0;
  for (int i = 0; i < COUNT_OF(activations); i++) {
    names[i] = activations[i].name;
    if (strcmp(names[i], fallback) == 0)
      usual = i;
  }
  int chosen = config_choice(config, key, usual, names, COUNT_OF(names));
  template_set(model, "activation", activations[chosen].function);
  template_set(model, "activation_name", activations[chosen].name);
}

void describe_embeddings(Template *model, const char *table, bool tied) {
  template_set_flag(model, "tied", tied);
  template_set(model, "embeddings",
               tied ? table : arena_printf(model->arena, "%s lm_head.weight", table));
}

void describe_dropout(Config *config, const char *key, double fallback, Template *model) {
  double rate = config_float(config, key, fallback, 0, 1);
  if (rate > 0)
    template_set_float(model, key, rate);
  template_set_if(model, "dropout", rate > 0);
}
