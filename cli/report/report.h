// `mlc plan --report`: one HTML file that explains a search's answer. The files here gather the
// figures as JSON, and those in page/ draw them.
#ifndef MLC_CLI_REPORT_REPORT_H
#define MLC_CLI_REPORT_REPORT_H

#include "cli/plan.h"

// Both return false after saying why. The first is for before the search, which may be long.
bool report_check_path(const char *path);
bool report_write(const Answer *answer, const char *path);

#endif
