// Consecutive ranks are joined into ranges.
#include "runtime/launch/rank_list.h"

#include <stdio.h>

enum { MAX_RANGES = 6 };

RankList rank_list(const bool *is_member, int ranks) {
  RankList list = {0};
  for (int rank = ranks - 1; rank >= 0; rank--)
    if (is_member[rank]) {
      list.count++;
      list.first = rank;
    }
  FILE *out = fmemopen(list.text, sizeof list.text, "w");
  fputs(list.count == 1 ? "rank" : "ranks", out);
  int listed = 0;
  for (int rank = 0, ranges = 0; rank < ranks && ranges < MAX_RANGES; rank++) {
    if (!is_member[rank])
      continue;
    int start = rank;
    while (rank + 1 < ranks && is_member[rank + 1])
      rank++;
    fprintf(out, "%s %d", ranges++ ? "," : "", start);
    if (rank > start)
      fprintf(out, "-%d", rank);
    listed += rank - start + 1;
  }
  if (listed < list.count)
    fprintf(out, " and %d more", list.count - listed);
  fclose(out);
  return list;
}
