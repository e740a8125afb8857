#include "support/spelling.h"

#include <ctype.h>
#include <string.h>

#include "support/numbers.h"

enum { LONGEST = 64 };

// Damerau-Levenshtein distance: how many letters must be added, dropped, changed or swapped with a
// neighbour. Case is ignored.
static int edit_distance(const char *a, int a_length, const char *b, int b_length) {
  int cost[LONGEST + 1][LONGEST + 1];
  for (int i = 0; i <= a_length; i++) {
    for (int j = 0; j <= b_length; j++) {
      if (!i || !j) {
        cost[i][j] = i + j;
        continue;
      }
      int change = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);
      cost[i][j] = (int)min(cost[i - 1][j - 1] + change, min(cost[i - 1][j], cost[i][j - 1]) + 1);
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        cost[i][j] = (int)min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost[a_length][b_length];
}

void spelling_consider(Spelling *spelling, const char *name) {
  size_t word_length = strlen(spelling->word), name_length = strlen(name);
  if (word_length > LONGEST || name_length > LONGEST)
    return;
  int distance = edit_distance(spelling->word, (int)word_length, name, (int)name_length);
  int allowed = (int)(word_length > name_length ? word_length : name_length) / 3;
  if (distance <= allowed && (!spelling->best || distance < spelling->distance)) {
    spelling->best = name;
    spelling->distance = distance;
  }
}
