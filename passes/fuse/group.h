// A generated kernel in the making, and the rules for when two can become one.
#ifndef MLC_PASSES_FUSE_GROUP_H
#define MLC_PASSES_FUSE_GROUP_H

#include "passes/fuse/fuse.h"

typedef struct {
  const Node *node;
  bool moved; // read at another index than the reader's own, somewhere
} Read;

typedef struct {
  NodeList roots;   // in the order of the list
  LIST(Read) reads; // of values that are not cloned, a view counting for its base too
  // The loops. They cover `whole`; reductions, and the work that follows them, cover `kept`.
  Strided whole, kept;
  bool reduces;
  bool has_rows; // short enough, and along memory: a second pass over one finds it in the cache
  bool updates;
  // A link in a long chain of scalars, such as the gradient's norm. It joins nothing, so that every
  // link is the same kernel.
  bool is_link;
} Group;

// The group of one root.
Group group_of(const Module *module, const Role *roles, Node *root, Arena *arena);

// Whether `next`, a group of one root, must run with or after `group`.
bool group_needs(const Group *next, const Group *group);
// If so, whether the two may share a kernel. `merged` is `next` and the groups that have joined it
// so far.
bool group_can_follow(const Group *merged, const Group *next, const Group *group);
// Whether two groups that do not need each other gain by being one.
bool group_is_sibling(const Group *next, const Group *group);
// Whether `second` may share the kernel of `first`, which it follows: one of them reduces rows, and
// the other sums the same columns and so needs no pass of its own.
bool groups_cross(const Mesh *mesh, const Group *first, const Group *second);
void group_absorb(Group *group, const Group *other, Arena *arena);

#endif
