// The families of models that `mlc import` knows. Each picks a template, and sets its variables
// from the config. Defaults for absent keys are those of transformers.
#ifndef MLC_CLI_IMPORT_FAMILIES_H
#define MLC_CLI_IMPORT_FAMILIES_H

#include "cli/import/config.h"
#include "cli/import/template.h"

typedef enum { FAMILY_GPT2, FAMILY_LLAMA, FAMILY_MISTRAL, FAMILY_QWEN2, FAMILY_QWEN3 } Family;

// Far beyond any real model, and small enough that no product of them overflows.
enum { MAX_LAYERS = 4096, MAX_WIDTH = 1 << 20, MAX_WORDS = 1 << 24, MAX_POSITIONS = 1 << 30 };

void describe_gpt2(Config *config, Template *model);
// Llama, and the families that differ from it in a few settings.
void describe_llama(Config *config, Family family, Template *model);

// What the families share.
void describe_context(Template *model, int64_t positions);
void describe_activation(Config *config, const char *key, const char *fallback, Template *model);
// `table` is the stored name of the tokens' embedding.
void describe_embeddings(Template *model, const char *table, bool tied);
// Sets the variable that is named like the key, unless the rate is 0.
void describe_dropout(Config *config, const char *key, double fallback, Template *model);

#endif
