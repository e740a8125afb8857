// `mlc opt`: runs passes on a dump, and prints the dump that follows.
#include "cli/commands.h"
#include "passes/compile.h"
#include "plan/module.h"

int command_opt(const CommandLine *line) {
  const char *pass = NULL;
  Module *module = load_dump(line->input, &pass);
  if (!module)
    return STATUS_FAILED;
  bool ok = module_verify(module, stderr) || complain("%s is not valid IR", line->input);
  for (int i = 0; ok && i < line->passes.count; i++) {
    ok = run_named_pass(line->passes.items[i], pass, module, stderr);
    pass = line->passes.items[i];
  }
  if (ok && pass)
    module_dump(module, pass, stdout);
  else if (ok)
    module_print(module, stdout);
  module_free(module);
  return ok ? STATUS_OK : STATUS_FAILED;
}
