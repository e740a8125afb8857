// Finds the name that a misspelt word was meant to be.
#ifndef MLC_SUPPORT_SPELLING_H
#define MLC_SUPPORT_SPELLING_H

// Set `word`, leave the rest zero, and offer each known name.
typedef struct {
  const char *word;
  const char *best; // NULL while no name is close
  int distance;
} Spelling;

void spelling_consider(Spelling *spelling, const char *name);

#endif
