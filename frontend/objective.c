// Losses and metrics. A term is a mean over the whole global batch: one sum, divided by one count
// that depends on the inputs alone, so that the count can be taken before the first microbatch.
#include "frontend/elaborator.h"

static Node *sum_all(Elaborator *e, Node *x) {
  return build_reduce(&e->builder, OP_SUM, x, &x->type->shape);
}

static ObjectiveTerm masked_mean(Elaborator *e, Value x, Value mask, Span span) {
  Node *test = as_test(e, mask, "the mask");
  mask = tensor_value(e, test, mask.span);
  unsigned origins = origins_of(e, test) & ~FROM_INPUT;
  if (origins)
    FAIL(e, mask.span,
         "a mask may depend on inputs alone, but this one depends on %s\n"
         "to weigh elements by a computed test, use select(test, x, 0) as the value",
         origins & FROM_PARAMETER ? "a parameter" : "dropout");
  Node *kept = apply_pointwise(e, OP_SELECT, (Value[]){mask, x, real_value(0, span)}, span).node;
  Value total = tensor_value(e, sum_all(e, kept), span);

  Value count = tensor_value(e, sum_all(e, as_node(e, mask, FORMAT_F32)), span);
  Shape unmasked = shape_minus(&kept->type->shape, &test->type->shape);
  if (unmasked.rank)
    count = apply_binary(e, OP_MUL, count, integer_value(shape_elements(&unmasked), span), span);
  Value divisor = apply_binary(e, OP_MAXIMUM, count, real_value(1, span), span);
  return (ObjectiveTerm){apply_binary(e, OP_DIV, total, divisor, span).node, total.node,
                         count.node};
}

static ObjectiveTerm mean(Elaborator *e, Value x, Span span) {
  Node *values = as_node(e, x, FORMAT_F32);
  Value total = tensor_value(e, sum_all(e, values), span);
  Value count = integer_value(shape_elements(&values->type->shape), span);
  Value quotient = values->type->shape.rank ? apply_binary(e, OP_DIV, total, count, span) : total;
  return (ObjectiveTerm){quotient.node, total.node, as_node(e, count, FORMAT_F32)};
}

static Objective *find_objective(Elaborator *e, ReportKind kind, const char *name) {
  const char *key = arena_printf(e->arena, "%s %s", report_names[kind], name);
  Objective *objective = table_get(&e->objectives_by_name, key);
  if (!objective) {
    objective = ARENA_NEW(e->arena, Objective);
    *objective = (Objective){.kind = kind, .name = arena_strdup(&e->module->arena, name)};
    table_put(&e->objectives_by_name, key, objective);
    LIST_PUSH(e->arena, e->objectives, objective);
  }
  return objective;
}

void add_objective_term(Elaborator *e, const Statement *statement) {
  Span span = statement->name.span;
  bool is_loss = statement->kind == STATEMENT_LOSS;
  require_model_phase(e, span, is_loss ? "'loss'" : "'metric'");
  Value x = evaluate(e, statement->value);
  Value mask = statement->extra ? evaluate(e, statement->extra) : boolean_value(true, span);
  locate(e, span);
  mask = without_gaps(e, x, mask, span);
  bool keeps_all = mask.kind == VALUE_BOOLEAN && mask.integer;
  ObjectiveTerm term = keeps_all ? mean(e, x, span) : masked_mean(e, x, mask, span);
  Objective *objective =
      find_objective(e, is_loss ? REPORT_LOSS : REPORT_METRIC, statement->name.symbol->text);
  LIST_PUSH(e->arena, objective->terms, term);
}

static Node *add_to(Elaborator *e, Node *sum, Node *term) {
  return sum ? build_binary(&e->builder, OP_ADD, sum, term) : term;
}

// Evaluation adds these up over many batches before it divides.
static void report_terms(Elaborator *e, const Objective *objective) {
  e->builder.name = objective->name;
  for (int i = 0; i < objective->terms.count; i++) {
    const ObjectiveTerm *term = &objective->terms.items[i];
    const char *label = term_label(objective->kind, objective->name, i, &e->module->arena);
    e->builder.source = term->mean->source;
    build_report(&e->builder, REPORT_SUM, label, term->sum);
    build_report(&e->builder, REPORT_COUNT, label, term->count);
  }
}

void report_objectives(Elaborator *e) {
  Node *total = NULL;
  for (int i = 0; i < e->objectives.count; i++) {
    const Objective *objective = e->objectives.items[i];
    e->builder.name = objective->name;
    e->builder.source = objective->terms.items[0].mean->source;
    Node *sum = NULL;
    for (int j = 0; j < objective->terms.count; j++)
      sum = add_to(e, sum, objective->terms.items[j].mean);
    build_report(&e->builder, objective->kind, objective->name, sum);
    e->builder.name = "loss";
    if (objective->kind == REPORT_LOSS)
      total = add_to(e, total, sum);
  }
  if (!total)
    FAIL(e, e->program->model->name.span,
         "the model has no loss, so there is nothing to train on\nadd one: loss name = ...");
  locate(e, e->program->model->name.span);
  build_report(&e->builder, REPORT_TOTAL, "loss", total);
  for (int i = 0; i < e->objectives.count; i++)
    report_terms(e, e->objectives.items[i]);
}
