// Prints where an evaluation leaves the sum and the count of each term of the losses and metrics.
#include <inttypes.h>

#include "codegen/host/printer.h"

static Table reports_by_label(const Module *module, ReportKind kind, Arena *arena) {
  Table reports = {.arena = arena};
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    if (node->op == OP_REPORT && node->attr->report == kind)
      table_put(&reports, node->attr->label, node);
  }
  return reports;
}

static void print_scalar(const HostPrinter *printer, const char *field, const Node *report) {
  fprintf(printer->out, ", .%s = {%d, %" PRId64 "}", field, report->stage,
          printer->buffers[report->id]->offset);
}

int print_terms(HostPrinter *printer) {
  const HostPrinter *evaluation = printer->evaluation;
  Table sums = reports_by_label(evaluation->module, REPORT_SUM, &printer->arena);
  Table counts = reports_by_label(evaluation->module, REPORT_COUNT, &printer->arena);
  const NodeList *nodes = &printer->module->nodes;
  FILE *out = printer->out;
  int printed = 0;
  fputs("static const MlcTerm terms[] = {\n", out);
  for (int i = 0, report = 0; i < nodes->count; i++) {
    const Attributes *attr = nodes->items[i]->attr;
    if (nodes->items[i]->op != OP_REPORT)
      continue;
    for (int term = 0; report_has_label(attr->report); term++, printed++) {
      const char *label = term_label(attr->report, attr->label, term, &printer->arena);
      if (!table_get(&sums, label))
        break;
      fprintf(out, "  {.report = %d", report);
      print_scalar(evaluation, "sum", table_get(&sums, label));
      print_scalar(evaluation, "count", table_get(&counts, label));
      fputs("}, // ", out);
      print_comment_text(label, out);
      fputc('\n', out);
    }
    report++;
  }
  fputs("};\n\n", out);
  return printed;
}
