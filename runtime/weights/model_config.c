// Compares and rewrites a config.json. cli/import reads the same keys, and must agree with this on
// what they mean.
#include "runtime/weights/model_config.h"

#include "runtime/support/files.h"

#include <stdlib.h>
#include <string.h>

#define METADATA_KEY "mlc_config"
#define ROPE "rope_parameters."
#define WINDOWS "mlc.windows."

// Sizes have no fallback here, since the tensors' shapes say what they are.
static const struct {
  const char *key, *fallback;
  const char *preferred; // another spelling, which counts first
} keys[] = {
    {"n_layer", NULL, "num_hidden_layers"},
    {"n_embd", NULL, "hidden_size"},
    {"n_head", "12", "num_attention_heads"},
    {"n_positions", NULL, "max_position_embeddings"},
    {"layer_norm_epsilon", "1e-5", NULL},
    {"activation_function", "\"gelu_new\"", NULL},
    {"scale_attn_weights", "true", NULL},
    {"scale_attn_by_inverse_layer_idx", "false", NULL},
    {"num_attention_heads", "32", NULL},
    {"rms_norm_eps", "1e-6", NULL},
    {"hidden_act", "\"silu\"", NULL},
    {"attention_bias", "false", NULL},
    {"mlp_bias", "false", NULL},
    {ROPE "rope_type", "\"default\"", NULL},
    {ROPE "rope_theta", "10000.0", NULL},
    {ROPE "partial_rotary_factor", "1.0", NULL},
};

static json_t *given(const json_t *object, const char *key) {
  json_t *value = json_object_get(object, key);
  return json_is_null(value) ? NULL : value;
}

static json_t *either(json_t *first, json_t *second) {
  return first ? first : second;
}

json_t *config_stated(const MlcProgram *program) {
  json_t *stated = json_object();
  for (int i = 0; i < program->config_key_count; i++)
    json_object_set_new(stated, program->config_keys[i].key,
                        json_loads(program->config_keys[i].json, JSON_DECODE_ANY, NULL));
  return stated;
}

const char *config_text(const json_t *config, const char *key) {
  const char *text = json_string_value(json_object_get(config, key));
  return text ? text : "";
}

static bool is_family(const json_t *config, const char *name) {
  return strcmp(config_text(config, "model_type"), name) == 0;
}

bool config_is_tied(const json_t *config) {
  const json_t *tied = given(config, "tie_word_embeddings");
  return tied ? json_is_true(tied) : is_family(config, "gpt2");
}

static const char *rope_section(const json_t *config) {
  return json_object_size(given(config, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
}

static json_t *rope_value(const json_t *config, const char *name) {
  const json_t *section = given(config, rope_section(config));
  if (strcmp(name, "rope_type") == 0)
    return either(given(section, name), given(section, "type"));
  if (strcmp(name, "original_max_position_embeddings") == 0)
    return either(either(given(config, name), given(section, name)),
                  given(config, "max_position_embeddings"));
  return either(given(section, name), given(config, name));
}

static json_int_t integer_or(const json_t *value, json_int_t fallback) {
  return value ? json_integer_value(value) : fallback;
}

// NULL for a layer that the config does not have.
static json_t *layer_window(const json_t *config, json_int_t layer) {
  if (layer >= integer_or(given(config, "num_hidden_layers"), 32))
    return NULL;
  bool is_mistral = is_family(config, "mistral");
  const char *type = json_string_value(json_array_get(given(config, "layer_types"), layer));
  bool slides = type ? strcmp(type, "sliding_attention") == 0
                     : is_mistral || layer >= integer_or(given(config, "max_window_layers"), 28);
  slides &= is_mistral || json_is_true(given(config, "use_sliding_window"));
  return json_integer(slides ? integer_or(json_object_get(config, "sliding_window"), 4096) : 0);
}

static json_t *nested_value(const json_t *object, const char *key) {
  const char *dot = strchr(key, '.');
  return dot ? nested_value(json_object_getn(object, key, dot - key), dot + 1) : given(object, key);
}

// The value in force, for the caller to release. NULL if the config does not determine it.
static json_t *value_in_force(const json_t *config, const char *key) {
  const char *layer = after_prefix(key, WINDOWS), *rope = after_prefix(key, ROPE);
  json_t *value = given(config, key);
  if (!value && layer)
    return layer_window(config, strtoll(layer, NULL, 10));
  if (strcmp(key, "tie_word_embeddings") == 0)
    return json_boolean(config_is_tied(config));
  value = either(value, rope ? rope_value(config, rope) : nested_value(config, key));
  for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
    if (strcmp(keys[i].key, key) != 0)
      continue;
    value = keys[i].preferred ? either(given(config, keys[i].preferred), value) : value;
    if (!value && keys[i].fallback)
      return json_loads(keys[i].fallback, JSON_DECODE_ANY, NULL);
  }
  return json_incref(value);
}

static bool is_of_config_json(const char *key) {
  return !after_prefix(key, "adapter.") && strcmp(key, "mlc.edited") != 0;
}

static bool are_equal(const json_t *a, const json_t *b) {
  if (json_is_number(a) && json_is_number(b))
    return json_number_value(a) == json_number_value(b);
  return json_equal(a, b);
}

json_t *config_differences(json_t *stated, const json_t *config) {
  json_t *differences = json_object(), *ours = NULL;
  const char *key = NULL;
  json_object_foreach(stated, key, ours) {
    json_t *theirs = is_of_config_json(key) ? value_in_force(config, key) : NULL;
    if (theirs && !are_equal(ours, theirs))
      json_object_set(differences, key, theirs);
    json_decref(theirs);
  }
  return differences;
}

static void set_nested(json_t *object, const char *key, json_t *value) {
  const char *dot = strchr(key, '.');
  if (!dot) {
    json_object_set(object, key, value);
    return;
  }
  if (!json_is_object(json_object_getn(object, key, dot - key)))
    json_object_setn_new(object, key, dot - key, json_object());
  set_nested(json_object_getn(object, key, dot - key), dot + 1, value);
}

// In the spelling that the config has, so that whatever read it before still can.
static void set_rope(json_t *config, const char *name, json_t *value) {
  const char *section = rope_section(config);
  bool has_section = json_object_size(given(config, section));
  bool is_theta = strcmp(name, "rope_theta") == 0;
  if (given(config, name) || (is_theta && !has_section))
    json_object_set(config, name, value);
  if (is_theta && given(config, name) && !given(given(config, section), name))
    return;
  section = has_section ? section : "rope_scaling";
  char *key = allocate_text("%s.%s", section, name);
  set_nested(config, key, value);
  free(key);
  if (strcmp(name, "rope_type") == 0)
    json_object_del(json_object_get(config, section), "type");
}

static void set_value(json_t *config, const char *key, json_t *value) {
  for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
    if (keys[i].preferred && strcmp(keys[i].key, key) == 0)
      json_object_del(config, keys[i].preferred);
  if (strcmp(key, "model_type") == 0)
    json_object_del(config, "architectures");
  if (after_prefix(key, ROPE))
    set_rope(config, after_prefix(key, ROPE), value);
  else
    set_nested(config, key, value);
}

static bool set_windows(json_t *config, json_t *stated, Failure *failure) {
  json_t *types = json_array(), *value = NULL;
  json_int_t window = 0;
  size_t sliding = 0;
  bool has_several = false;
  const char *key = NULL;
  json_object_foreach(stated, key, value) {
    json_int_t own = json_integer_value(value);
    if (!after_prefix(key, WINDOWS))
      continue;
    has_several |= own && window && own != window;
    window = own ? own : window;
    sliding += own != 0;
    json_array_append_new(types, json_string(own ? "sliding_attention" : "full_attention"));
  }
  json_object_set_new(config, "sliding_window", window ? json_integer(window) : json_null());
  bool is_mistral = is_family(config, "mistral");
  if (!is_mistral)
    json_object_set_new(config, "use_sliding_window", json_boolean(window));
  if (!is_mistral || given(config, "layer_types") || (sliding && sliding < json_array_size(types)))
    json_object_set(config, "layer_types", types);
  json_decref(types);
  return !has_several ||
         FAIL(failure, "its layers have sliding windows of several sizes, and a config has one");
}

bool config_restate(json_t *config, json_t *stated, Failure *failure) {
  json_t *before = json_deep_copy(config), *ours = NULL;
  bool has_windows = false, moves_windows = false;
  const char *key = NULL;
  json_object_foreach(stated, key, ours) {
    json_t *theirs = value_in_force(before, key);
    bool is_window = after_prefix(key, WINDOWS), differs = !are_equal(ours, theirs);
    has_windows |= is_window;
    moves_windows |= differs && (is_window || strcmp(key, "num_hidden_layers") == 0 ||
                                 strcmp(key, "model_type") == 0);
    // transformers checks types, and 2.0 is written as 2.
    json_t *value = json_is_real(theirs) && json_is_integer(ours)
                        ? json_real(json_number_value(ours))
                        : json_incref(ours);
    if (differs && !is_window && is_of_config_json(key))
      set_value(config, key, value);
    json_decref(value);
    json_decref(theirs);
  }
  json_decref(before);
  return !has_windows || !moves_windows || set_windows(config, stated, failure);
}

json_t *adapter_keys_of(json_t *stated) {
  json_t *adapter = NULL, *value = NULL;
  const char *key = NULL;
  json_object_foreach(stated, key, value) {
    if (!after_prefix(key, "adapter."))
      continue;
    adapter = adapter ? adapter : json_object();
    json_object_set(adapter, after_prefix(key, "adapter."), value);
  }
  return adapter;
}

void header_state_config(SafetensorsHeader *header, const MlcProgram *program, bool has_adapter) {
  json_t *stated = config_stated(program);
  for (int i = 0; !has_adapter && i < program->config_key_count; i++)
    if (after_prefix(program->config_keys[i].key, "adapter."))
      json_object_del(stated, program->config_keys[i].key);
  char *text = json_dumps(stated, JSON_COMPACT);
  if (json_object_size(stated))
    json_object_set_new(json_object_get(header->json, "__metadata__"), METADATA_KEY,
                        json_string(text));
  free(text);
  json_decref(stated);
}

json_t *config_of_metadata(const json_t *metadata) {
  return json_loads(config_text(metadata, METADATA_KEY), 0, NULL);
}

ValueText config_value_text(const json_t *value) {
  ValueText shown = {""};
  char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
  snprintf(shown.text, sizeof shown.text, "%s", text ? text : "missing");
  free(text);
  return shown;
}
