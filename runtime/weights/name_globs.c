// Each pattern is respelled for fnmatch, which gives more characters a meaning, and counts bytes.
#include "runtime/weights/name_globs.h"

#include "runtime/support/failure.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

static bool matches(const char *start, const char *end, const char *name) {
  static const char one_utf8_character[] = "[!\x80-\xbf]*([\x80-\xbf])";
  char *pattern = allocate_zeroed(end - start + 1, sizeof one_utf8_character), *next = pattern;
  for (; start < end; start++)
    if (*start == '?') {
      next = stpcpy(next, one_utf8_character);
    } else {
      if (*start != '*')
        *next++ = '\\';
      *next++ = *start;
    }
  bool result = fnmatch(pattern, name, FNM_EXTMATCH) == 0;
  free(pattern);
  return result;
}

bool name_is_selected(const char *globs, const char *name) {
  bool selected = false;
  for (const char *start = globs, *end; *(start += strspn(start, " ")); start = end) {
    end = start + strcspn(start, " ");
    if (matches(start + (*start == '!'), end, name))
      selected = *start != '!';
  }
  return selected;
}
