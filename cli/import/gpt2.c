// Imports GPT-2.
#include <inttypes.h>

#include "cli/import/families.h"

extern const char gpt2_template[];

// transformers also takes the names that other families use, and prefers them.
static const char *either_key(Config *config, const char *own, const char *common) {
  return config_has(config, common) ? common : own;
}

static void describe_sizes(Config *config, Template *model) {
  const char *layers_key = either_key(config, "n_layer", "num_hidden_layers");
  const char *embed_key = either_key(config, "n_embd", "hidden_size");
  const char *heads_key = either_key(config, "n_head", "num_attention_heads");
  const char *context_key = either_key(config, "n_positions", "max_position_embeddings");
  int64_t embed = config_integer(config, embed_key, 768, 1, MAX_WIDTH);
  int64_t heads = config_integer(config, heads_key, 12, 1, MAX_WIDTH);
  if (embed % heads)
    config_refuse(config, heads_key, "%" PRId64 " heads do not divide '%s', which is %" PRId64,
                  heads, embed_key, embed);
  describe_context(model, config_integer(config, context_key, 1024, 1, MAX_WORDS));
  template_set_integer(model, "layers", config_integer(config, layers_key, 12, 1, MAX_LAYERS));
  template_set_integer(model, "vocab", config_integer(config, "vocab_size", 50257, 1, MAX_WORDS));
  template_set_integer(model, "embed", embed);
  template_set_integer(model, "hidden", config_integer(config, "n_inner", 4 * embed, 1, MAX_WIDTH));
  template_set_integer(model, "heads", heads);
}

static void describe_score_scale(Config *config, Template *model) {
  bool by_size = config_flag(config, "scale_attn_weights", true);
  bool by_layer = config_flag(config, "scale_attn_by_inverse_layer_idx", false);
  template_set_if(model, "by_layer", by_layer);
  template_set_flag(model, "by_size_key", by_size);
  template_set_flag(model, "by_layer_key", by_layer);
  const char *scale = arena_printf(config->arena, ", scale = %s%s", by_size ? "rsqrt(head)" : "1",
                                   by_layer ? " / (i + 1)" : "");
  template_set(model, "scale", by_size && !by_layer ? "" : scale);
}

void describe_gpt2(Config *config, Template *model) {
  model->text = gpt2_template;
  if (config_flag(config, "add_cross_attention", false))
    config_refuse(config, "add_cross_attention", "mlc imports no decoder that needs an encoder");
  describe_sizes(config, model);
  describe_score_scale(config, model);
  describe_activation(config, "activation_function", "gelu_new", model);
  describe_dropout(config, "embd_pdrop", 0.1, model);
  describe_dropout(config, "resid_pdrop", 0.1, model);
  describe_dropout(config, "attn_pdrop", 0.1, model);
  template_set_if(model, "attention_dropout", config_float(config, "attn_pdrop", 0.1, 0, 1) > 0);
  template_set_float(model, "eps", config_float(config, "layer_norm_epsilon", 1e-5, 0, 1));
  describe_embeddings(model, "wte.weight", config_flag(config, "tie_word_embeddings", true));
}
