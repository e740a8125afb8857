// Imports Llama, Mistral, Qwen2 and Qwen3.
#include <inttypes.h>

#include "cli/import/families.h"

extern const char llama_template[];

typedef struct {
  int64_t vocab, hidden, positions;
  int64_t kv_heads, head; // 0: derived from the other sizes
} Defaults;

static const Defaults family_defaults[] = {
    [FAMILY_LLAMA] = {.vocab = 32000, .hidden = 11008, .positions = 2048},
    [FAMILY_MISTRAL] = {.vocab = 32000, .hidden = 14336, .positions = 131072, .kv_heads = 8},
    [FAMILY_QWEN2] = {.vocab = 151936, .hidden = 22016, .positions = 32768, .kv_heads = 32},
    [FAMILY_QWEN3] =
        {.vocab = 151936, .hidden = 22016, .positions = 32768, .kv_heads = 32, .head = 128},
};

static void describe_heads(Config *config, const Defaults *defaults, int64_t embed,
                           Template *model) {
  int64_t heads = config_integer(config, "num_attention_heads", 32, 1, MAX_WIDTH);
  // A null asks for one key head for each query head, whatever the family's default is.
  bool usual = defaults->kv_heads && !config_find(config, "num_key_value_heads");
  int64_t kv_heads = config_integer(config, "num_key_value_heads",
                                    usual ? defaults->kv_heads : heads, 1, MAX_WIDTH);
  if (heads % kv_heads)
    config_refuse(config, "num_key_value_heads",
                  "%" PRId64 " does not divide 'num_attention_heads', which is %" PRId64, kv_heads,
                  heads);

  int64_t head = config_integer(config, "head_dim", defaults->head, 1, MAX_WIDTH / heads);
  if (!head && embed % heads)
    config_refuse(config, "num_attention_heads",
                  "%" PRId64 " heads do not divide 'hidden_size', which is %" PRId64
                  ", and there is no 'head_dim'",
                  heads, embed);
  head = head ? head : embed / heads;
  if (head % 2)
    config_refuse(config, "head_dim", "rotary positions need an even size of head, not %" PRId64,
                  head);
  template_set_integer(model, "kv_heads", kv_heads);
  template_set_integer(model, "group", heads / kv_heads);
  template_set_integer(model, "freq", head / 2);
}

static void describe_parts(Config *config, Family family, Template *model) {
  bool biased = (family == FAMILY_LLAMA || family == FAMILY_QWEN3) &&
                config_flag(config, "attention_bias", false);
  describe_embeddings(model, "model.embed_tokens.weight",
                      config_flag(config, "tie_word_embeddings", false));
  template_set_if(model, "qkv_bias", biased || family == FAMILY_QWEN2);
  template_set_if(model, "output_bias", biased);
  bool mlp_biased = family == FAMILY_LLAMA && config_flag(config, "mlp_bias", false);
  template_set_if(model, "mlp_bias", mlp_biased);
  if (family == FAMILY_LLAMA || family == FAMILY_QWEN3)
    template_set_flag(model, "attention_bias_key", biased);
  if (family == FAMILY_LLAMA)
    template_set_flag(model, "mlp_bias_key", mlp_biased);
  template_set_if(model, "qk_norm", family == FAMILY_QWEN3);
}

static void describe_vocabulary(Config *config, const Defaults *defaults, Template *model) {
  int64_t vocab = config_integer(config, "vocab_size", defaults->vocab, 1, MAX_WORDS);
  template_set_integer(model, "vocab", vocab);
  // PyTorch counts a negative one from the end.
  int64_t pad = config_integer(config, "pad_token_id", vocab, -vocab, vocab - 1);
  if (pad != vocab)
    template_set_integer(model, "pad_token", (pad + vocab) % vocab);
}

// The key within the section if it is there, and else at the top level.
static const char *rope_key(Config *config, const char *section, const char *name) {
  const char *inner = arena_printf(config->arena, "%s.%s", section, name);
  return config_has(config, inner) ? inner : name;
}

static double rope_factor(Config *config, const char *section, const char *name, Template *model) {
  const char *key = arena_printf(config->arena, "%s.%s", section, name);
  double factor = config_float(config, key, 0, 1e-6, 1e6);
  if (factor == 0)
    config_refuse(config, key, "this kind of rotary scaling needs it");
  template_set_float(model, name, factor);
  return factor;
}

static void describe_llama3_scaling(Config *config, const char *section, int64_t positions,
                                    Template *model) {
  double low = rope_factor(config, section, "low_freq_factor", model);
  if (rope_factor(config, section, "high_freq_factor", model) <= low)
    config_refuse(config, rope_key(config, section, "high_freq_factor"),
                  "it must be more than 'low_freq_factor'");
  // Unlike the other rotary settings, this one counts first at the top level.
  const char *key = "original_max_position_embeddings";
  key = config_has(config, key) ? key : rope_key(config, section, key);
  template_set_integer(model, "original_context",
                       config_integer(config, key, positions, 1, MAX_POSITIONS));
}

static void describe_frequencies(Config *config, int64_t positions, Template *model) {
  enum { PLAIN, LINEAR, LLAMA3 };
  static const char *const kinds[] = {"default", "linear", "llama3"};
  const char *section = config_has(config, "rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (config_has(config, section) && !json_is_object(config_find(config, section)))
    config_refuse(config, section, "it must be an object");
  if (config_has(config, arena_printf(config->arena, "%s.full_attention", section)) ||
      config_has(config, arena_printf(config->arena, "%s.sliding_attention", section)))
    config_refuse(config, section, "mlc imports one rotary setting for all layers");
  const char *partial = rope_key(config, section, "partial_rotary_factor");
  if (config_float(config, partial, 1, 0, 1) != 1)
    config_refuse(config, partial, "mlc imports only models that rotate the whole head");

  const char *kind_key = arena_printf(config->arena, "%s.rope_type", section);
  if (!config_find(config, kind_key))
    kind_key = arena_printf(config->arena, "%s.type", section);
  int kind = config_choice(config, kind_key, PLAIN, kinds, COUNT_OF(kinds));
  double theta = config_float(config, rope_key(config, section, "rope_theta"), 10000, 1, 1e30);
  template_set_float(model, "theta", theta);
  template_set(model, "rope_type", kinds[kind]);
  template_set_if(model, "linear_scaling", kind == LINEAR);
  template_set_if(model, "llama3_scaling", kind == LLAMA3);
  if (kind != PLAIN)
    rope_factor(config, section, "factor", model);
  if (kind == LLAMA3)
    describe_llama3_scaling(config, section, positions, model);
}

// 0 for none.
static int64_t read_window(Config *config, Family family) {
  bool used = family == FAMILY_MISTRAL ||
              (family != FAMILY_LLAMA && config_flag(config, "use_sliding_window", false));
  if (!used || json_is_null(config_find(config, "sliding_window")))
    return 0;
  return config_integer(config, "sliding_window", 4096, 1, MAX_POSITIONS);
}

static void find_sliding_layers(Config *config, Family family, int64_t window, int layers,
                                bool *slides) {
  static const char *const types[] = {"full_attention", "sliding_attention"};
  if (!config_has(config, "layer_types")) {
    int64_t first = window && family != FAMILY_MISTRAL
                        ? config_integer(config, "max_window_layers", 28, 0, MAX_LAYERS)
                        : 0;
    for (int i = 0; i < layers; i++)
      slides[i] = window && i >= first;
    return;
  }
  if (json_array_size(config_find(config, "layer_types")) != (size_t)layers)
    config_refuse(config, "layer_types", "it must list each of the %d layers", layers);
  for (int i = 0; i < layers; i++) {
    const char *key = arena_printf(config->arena, "layer_types.%d", i);
    slides[i] = config_choice(config, key, 0, types, COUNT_OF(types));
    if (slides[i] && !window)
      config_refuse(config, key, "the model has no 'sliding_window' in use");
  }
}

// An expression in the layer's number, i.
static void describe_window(Config *config, Family family, int layers, Template *model) {
  Arena *arena = config->arena;
  int64_t window = read_window(config, family);
  bool *slides = ARENA_ARRAY(arena, bool, layers + 1);
  find_sliding_layers(config, family, window, layers, slides);
  const char *test = NULL, *expression = NULL;
  for (int first = 0, end; first < layers; first = end + 1) {
    for (end = first; slides[end];)
      end++;
    if (end - first == layers) {
      expression = "sliding_window";
    } else if (end > first) {
      const char *range = end - first == 1 ? arena_printf(arena, "i == %d", first)
                                           : arena_printf(arena, "i >= %d && i < %d", first, end);
      test = test ? arena_printf(arena, "%s || %s", test, range) : range;
    }
  }
  if (test)
    expression = arena_printf(arena, "select(%s, sliding_window, 0)", test);
  if (expression) {
    template_set_integer(model, "window", window);
    template_set(model, "layer_window", expression);
  }
  if (family != FAMILY_LLAMA)
    template_set(model, "may_slide", expression ? "window" : "0");
}

void describe_llama(Config *config, Family family, Template *model) {
  model->text = llama_template;
  const Defaults *defaults = &family_defaults[family];
  int layers = (int)config_integer(config, "num_hidden_layers", 32, 1, MAX_LAYERS);
  int64_t embed = config_integer(config, "hidden_size", 4096, 1, MAX_WIDTH);
  int64_t positions =
      config_integer(config, "max_position_embeddings", defaults->positions, 1, MAX_POSITIONS);
  template_set_integer(model, "layers", layers);
  template_set_integer(model, "embed", embed);
  template_set_integer(model, "hidden",
                       config_integer(config, "intermediate_size", defaults->hidden, 1, MAX_WIDTH));
  template_set_float(model, "eps", config_float(config, "rms_norm_eps", 1e-6, 0, 1));
  describe_context(model, positions);
  describe_vocabulary(config, defaults, model);
  describe_heads(config, defaults, embed, model);
  describe_parts(config, family, model);
  describe_frequencies(config, positions, model);
  describe_window(config, family, layers, model);
  describe_activation(config, "hidden_act", "silu", model);
  describe_dropout(config, "attention_dropout", 0, model);
}
