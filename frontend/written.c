// Records each definition's tokens, by which a trainer tells whether a checkpoint is of its model.
//
// These names and texts are part of the checkpoint format: a later mlc must give the same ones for
// the same model file. So they come from the tokens alone, and from nothing that mlc works out.
#include "frontend/written.h"

typedef struct {
  Diagnostics *diagnostics;
  Program *program;
  Span rest;
  LIST(char) text;
} Tokens;

static void take_until(Tokens *tokens, int offset) {
  Span piece = tokens->rest;
  piece.length = offset - piece.offset;
  const char *text = span_tokens(tokens->diagnostics, &tokens->program->symbols, piece);
  if (*text && tokens->text.count)
    LIST_PUSH(tokens->diagnostics->arena, tokens->text, ' ');
  for (; *text; text++)
    LIST_PUSH(tokens->diagnostics->arena, tokens->text, *text);
}

// Config statements change nothing that is trained, so a run resumes whether or not its model has
// gained them.
static void skip_config_statements(Tokens *tokens, const Block *block) {
  for (int i = 0; i < block->count; i++) {
    const Statement *statement = block->items[i];
    if (statement->kind == STATEMENT_CONFIG) {
      take_until(tokens, statement->name.span.offset);
      tokens->rest.offset = statement->name.span.offset + statement->name.span.length;
    }
    skip_config_statements(tokens, &statement->body);
    skip_config_statements(tokens, &statement->otherwise);
  }
}

static void record(Diagnostics *diagnostics, Program *program, const Definition *definition,
                   Module *module) {
  static const char *const kinds[] = {[DEFINITION_CONST] = "const",
                                      [DEFINITION_DIM] = "dim",
                                      [DEFINITION_SETTING] = "setting",
                                      [DEFINITION_FUNCTION] = "fn"};
  Arena *arena = &module->arena;
  const char *name =
      definition->kind == DEFINITION_MODEL
          ? "model"
          : arena_printf(arena, "%s %s", kinds[definition->kind], definition->name.symbol->text);
  Span span = definition->value ? definition->value->span : definition->span;
  Tokens tokens = {diagnostics, program, .rest = span};
  skip_config_statements(&tokens, &definition->body);
  take_until(&tokens, span.offset + span.length);
  LIST_PUSH(arena, module->written,
            (Written){name, arena_strndup(arena, tokens.text.items, tokens.text.count)});
}

void record_written(Diagnostics *diagnostics, Program *program, Module *module) {
  for (int i = 0; i < program->globals.count; i++)
    record(diagnostics, program, program->globals.items[i], module);
  for (int i = 0; i < program->symbols.all.count; i++) {
    const Definition *function = program->symbols.all.items[i]->defined[SPACE_FUNCTION];
    if (function)
      record(diagnostics, program, function, module);
  }
  record(diagnostics, program, program->model, module);
}
