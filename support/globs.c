// Matching is done here because fnmatch gives `[` and `\` meanings that stored names must not have.
#include "support/globs.h"

#include <string.h>

bool next_glob(const char **text, Glob *glob) {
  const char *start = *text + strspn(*text, " ");
  *text = start + strcspn(start, " ");
  *glob = (Glob){start + (*start == '!'), *text, *start == '!'};
  return *start;
}

static const char *after_character(const char *text) {
  do
    text++;
  while ((*text & 0xC0) == 0x80);
  return text;
}

// On a mismatch only the latest star need take more, which keeps the time quadratic.
bool glob_matches(Glob glob, const char *name) {
  const char *pattern = glob.start, *after_star = NULL, *star_reach = name;
  while (*name) {
    if (pattern < glob.end && *pattern == '*') {
      after_star = ++pattern;
      star_reach = name;
    } else if (pattern < glob.end && (*pattern == '?' || *pattern == *name)) {
      name = *pattern++ == '?' ? after_character(name) : name + 1;
    } else if (after_star) {
      pattern = after_star;
      name = star_reach = after_character(star_reach);
    } else {
      return false;
    }
  }
  while (pattern < glob.end && *pattern == '*')
    pattern++;
  return pattern == glob.end;
}

bool globs_select(const char *globs, const char *name) {
  bool selected = false;
  for (Glob glob; next_glob(&globs, &glob);)
    if (glob_matches(glob, name))
      selected = !glob.excludes;
  return selected;
}

int glob_work(const char *globs, const char *name) {
  enum { COMPARISONS_PER_UNIT = 256 };
  return (int)(strlen(globs) * strlen(name) / COMPARISONS_PER_UNIT);
}
