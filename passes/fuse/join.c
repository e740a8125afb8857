// Makes one product of several that share an operand:
//
//   x w1, x w2          become the parts of  x [w1 w2]
//   d1 w1 + d2 w2       becomes              [d1 d2] [w1 w2]
//   x d1, x d2          become the parts of  x [d1 d2], as do their accumulates and all-reduces
//
// It starts from weights that the prologue makes in 16 bits. Those are copies anyway, so joining
// them takes no memory, and the parameters stay as they are.
#include <string.h>

#include "ir/analysis.h"
#include "passes/fuse/joint.h"

enum { ALIGNED_ELEMENTS = 8 };

typedef LIST(Joint *) JointList;

static bool is_open_matmul(const Joiner *joiner, const Node *node) {
  return node->op == OP_DOT && node_in_body(node) && !joiner->replacements[node->id];
}

// NULL if the matmul does not read `operand`, or reads it twice.
static Node *other_operand(const Node *dot, const Node *operand) {
  Node *const *both = dot->operands;
  return both[0] == both[1]   ? NULL
         : both[0] == operand ? both[1]
         : both[1] == operand ? both[0]
                              : NULL;
}

// In the order of the parameter that it comes from.
static Shape own_dims(const Node *weight, const Node *x) {
  const Node *source = weight;
  for (int i = 0; i < source->operand_count; i++) {
    if (shape_same_set(&source->operands[i]->type->shape, &weight->type->shape)) {
      source = source->operands[i];
      i = -1;
    }
  }
  return shape_minus(&source->type->shape, &x->type->shape);
}

// An odd part would put those after it out of alignment.
static bool is_aligned(const Mesh *mesh, const Node *weight, const Shape *own) {
  int64_t length = 1;
  for (int i = 0; i < own->rank; i++)
    length *= type_extent(mesh, weight->type, own->dims[i]);
  return length % ALIGNED_ELEMENTS == 0;
}

static Node *joinable_weight(const Joiner *joiner, const bool *is_joined, const Node *dot,
                             const Node *x) {
  Node *weight = dot->op == OP_DOT && dot->region == REGION_FORWARD ? other_operand(dot, x) : NULL;
  if (!weight || weight->region != REGION_PROLOGUE || !dtype_is_half(weight->type->dtype) ||
      is_joined[weight->id] || joiner->users[weight->id].items[0]->region == REGION_PROLOGUE)
    return NULL;
  Shape own = own_dims(weight, x);
  for (int i = 0; i < own.rank; i++)
    if (own.dims[i]->dealt)
      return NULL;
  return own.rank ? weight : NULL;
}

// The weights that suit that of the user number `first` of x; NULL if no other does.
static Joint *gather_weights(Joiner *joiner, bool *is_joined, const Node *x, int first) {
  const Mesh *mesh = &joiner->module->mesh;
  const NodeList *users = &joiner->users[x->id];
  const Node *leader = users->items[first];
  Seams seams = {0};
  Joint joint = {0};
  for (int i = first; i < users->count && seams.count < MOST_PARTS; i++) {
    const Node *dot = users->items[i];
    Node *weight = joinable_weight(joiner, is_joined, dot, x);
    if (i == first ? !weight : !are_near(joiner, leader, dot))
      break;
    if (!weight)
      continue;
    const Shape *own = &seams.own[seams.count];
    seams.own[seams.count] = own_dims(weight, x);
    joint.parts[seams.count] = weight;
    is_joined[weight->id] =
        parts_fit(leader, seams.own, dot, own) &&
        parts_fit(joint.parts[0], seams.own, weight, own) &&
        is_aligned(mesh, joint.parts[0], seams.own) == is_aligned(mesh, weight, own);
    seams.count += is_joined[weight->id];
  }
  if (seams.count == 1)
    is_joined[joint.parts[0]->id] = false;
  if (seams.count < 2)
    return NULL;
  seams_measure(joiner->module, &seams, joint.parts);
  joint.seams = memcpy(ARENA_NEW(joiner->scratch, Seams), &seams, sizeof seams);
  joint_concatenate(joiner, &joint, joint.parts[0]);
  return memcpy(ARENA_NEW(joiner->scratch, Joint), &joint, sizeof joint);
}

// Whether the backward pass reads the value, or a view of it.
static bool is_kept(const Joiner *joiner, const Node *node) {
  const NodeList *users = &joiner->users[node->id];
  for (int i = 0; node->region == REGION_FORWARD && i < users->count; i++)
    if (users->items[i]->region == REGION_BACKWARD ||
        (can_be_view(users->items[i]) && is_kept(joiner, users->items[i])))
      return true;
  return false;
}

// A view would keep all of `joined` for the backward pass, so a small share of it is copied out.
static void replace_with_parts(Joiner *joiner, const Seams *seams, Node *const *parts,
                               Node *joined) {
  int64_t kept = 0, all = 0;
  for (int i = 0; i < seams->count; i++) {
    all += seams->windows[i].length;
    kept += is_kept(joiner, parts[i]) ? seams->windows[i].length : 0;
  }
  for (int i = 0; i < seams->count; i++) {
    Builder builder = builder_at(joiner->module, parts[i]);
    builder.region = joined->op == OP_ACCUMULATE ? REGION_EPILOGUE : builder.region;
    Node *part = build_part(&builder, joined, seams->windows[i], &seams->own[i], parts[i]->type);
    if (2 * kept <= all && is_kept(joiner, parts[i])) {
      part = build_unary(&builder, OP_COPY, part);
      part->type = part->operands[0]->type;
    }
    joiner->replacements[parts[i]->id] = part;
  }
}

// The node's one user, if that can work on a joined value as well.
static Node *next_in_step(const Joiner *joiner, const Node *node) {
  const NodeList *users = &joiner->users[node->id];
  Node *user = users->count == 1 ? users->items[0] : NULL;
  if (!user || user->op == OP_ALL_REDUCE)
    return user;
  bool ends_sum = user->op == OP_ACCUMULATE && user->operand_count == 1 &&
                  joiner->users[user->id].items[0]->region == REGION_EPILOGUE;
  return ends_sum ? user : NULL;
}

// Joins the users of `parts` for as long as they go in step, and hands the last ones their parts.
static void spread(Joiner *joiner, const Seams *seams, Node *const *parts, Node *joined) {
  Node *users[MOST_PARTS];
  bool in_step = true;
  for (int i = 0; i < seams->count && in_step; i++) {
    users[i] = next_in_step(joiner, parts[i]);
    in_step =
        users[i] && users[i]->op == users[0]->op && users[i]->attr->axes == users[0]->attr->axes;
  }
  if (!in_step || !all_fit(joiner, seams, users)) {
    replace_with_parts(joiner, seams, parts, joined);
    return;
  }
  for (int i = 0; i < seams->count; i++)
    joiner->replacements[parts[i]->id] = joined;
  spread(joiner, seams, users, build_joined(joiner, seams, users, &joined));
}

// Whether the matmul is of x and the part, and keeps the latter's own dimensions.
static bool fans_out(const Node *dot, const Node *part, const Shape *own, const Node *x) {
  Shape lacking = shape_minus(&part->type->shape, &x->type->shape);
  return other_operand(dot, part) == x && shape_includes(&lacking, own);
}

// A matmul adds straight into its accumulate, and a part of a matmul cannot.
static bool would_stop_adding_in_place(const Joiner *joiner, const Seams *seams,
                                       Node *const *dots) {
  bool any_adds = false, all_go_on = true;
  for (int i = 0; i < seams->count; i++) {
    const Node *user = joiner->users[dots[i]->id].items[0];
    any_adds |= user->op == OP_ACCUMULATE;
    all_go_on &= user->op == OP_ACCUMULATE && next_in_step(joiner, dots[i]);
  }
  return any_adds && !all_go_on;
}

// A reduce-scatter works in place on a sum of its own, which lies in the order that it needs.
static bool is_scattered(const Joiner *joiner, const Node *node) {
  const Node *user = joiner->users[node->id].items[0];
  return user->op == OP_REDUCE_SCATTER ||
         ((user->op == OP_ACCUMULATE || user->op == OP_ALL_REDUCE) && is_scattered(joiner, user));
}

// Joins the products of one value with all parts. A sum over the examples reaches nothing else in
// the body, so with `sums_only` the parts may be values of the body, and no cycle arises.
static void join_fans(Joiner *joiner, const Joint *joint, bool sums_only) {
  const Seams *seams = joint->seams;
  const NodeList *leaders = &joiner->users[joint->parts[0]->id];
  for (int first = 0; first < leaders->count; first++) {
    Node *leader = leaders->items[first], *dots[MOST_PARTS] = {0};
    Node *x = is_open_matmul(joiner, leader) ? other_operand(leader, joint->parts[0]) : NULL;
    if (!x ||
        (sums_only && (node_has(leader, joiner->module->batch) || is_scattered(joiner, leader))))
      continue;
    for (int i = 0; i < seams->count; i++) {
      const NodeList *users = &joiner->users[joint->parts[i]->id];
      for (int j = 0; j < users->count && !dots[i]; j++) {
        Node *dot = users->items[j];
        if (is_open_matmul(joiner, dot) && fans_out(dot, joint->parts[i], &seams->own[i], x) &&
            are_near(joiner, leader, dot))
          dots[i] = dot;
      }
    }
    if (all_fit(joiner, seams, dots) && !would_stop_adding_in_place(joiner, seams, dots))
      spread(joiner, seams, dots, build_joined(joiner, seams, dots, (Node *[]){x, joint->whole}));
  }
}

// The matmuls that are left read their part of the whole, so that it is not stored twice.
static void read_from_whole(Joiner *joiner, const Joint *joint, bool sums_only) {
  const Seams *seams = joint->seams;
  for (int i = 0; i < seams->count; i++) {
    Node *part = joint->parts[i];
    const NodeList *users = &joiner->users[part->id];
    for (int j = 0; j < users->count; j++) {
      Node *dot = users->items[j];
      if (!is_open_matmul(joiner, dot) || !other_operand(dot, part) ||
          (sums_only && (node_has(dot, joiner->module->batch) ||
                         dot->region != joint->whole->region || dot->chunk != joint->whole->chunk)))
        continue;
      Builder builder = builder_at(joiner->module, dot);
      dot->operands[dot->operands[1] == part] =
          build_part(&builder, joint->whole, seams->windows[i], &seams->own[i], part->type);
    }
  }
}

// The addition that is the term's one user, if it has the term's type.
static Node *sum_above(const Joiner *joiner, const Node *term) {
  const NodeList *users = &joiner->users[term->id];
  Node *sum = users->count == 1 && users->items[0]->op == OP_ADD ? users->items[0] : NULL;
  const Shape none = {0};
  return sum && !joiner->replacements[sum->id] && are_near(joiner, term, sum) &&
                 parts_fit(term, &none, sum, &none)
             ? sum
             : NULL;
}

static const Node *total_of(const Joiner *joiner, const Node *term) {
  for (const Node *sum; (sum = sum_above(joiner, term));)
    term = sum;
  return term;
}

// Takes a term out of its sum. `dropped` marks the terms, and the sums of them, that have gone.
static void drop_term(Joiner *joiner, bool *dropped, const Node *term) {
  Node *sum = joiner->users[term->id].items[0], *rest = sum->operands[sum->operands[0] == term];
  dropped[term->id] = true;
  joiner->replacements[sum->id] = dropped[rest->id] ? NULL : rest;
  if (dropped[rest->id])
    drop_term(joiner, dropped, sum);
}

// A factor that must be stored anyway is copied into the whole. That may cost no more than the
// terms did.
static bool factors_are_cheap(const Joiner *joiner, const Joint *factors, const Node *term) {
  const Mesh *mesh = &joiner->module->mesh;
  int64_t copied = 0;
  for (int i = 0; i < factors->seams->count; i++) {
    const Node *factor = factors->parts[i];
    const NodeList *users = &joiner->users[factor->id];
    bool is_stored = !is_generated(factor) || can_be_view(factor);
    for (int j = 0; j < users->count; j++)
      is_stored |= users->items[j]->op != OP_DOT;
    for (int j = 0; j < i; j++)
      if (factors->parts[j] == factor)
        return false;
    copied += is_stored ? type_elements(mesh, factor->type) : 0;
  }
  return copied / factors->seams->count <= type_elements(mesh, term->type);
}

// Finds the terms of the leader's total that sum over each part's own dimensions, and their
// factors.
static bool find_terms(const Joiner *joiner, const Joint *weights, const Node *leader, Node **terms,
                       Joint *factors) {
  const Seams *seams = weights->seams;
  const Node *total = total_of(joiner, leader);
  for (int i = 0; i < seams->count; i++) {
    const NodeList *users = &joiner->users[weights->parts[i]->id];
    for (int j = 0; j < users->count && !terms[i]; j++) {
      Node *dot = users->items[j];
      Node *factor = is_open_matmul(joiner, dot) ? other_operand(dot, weights->parts[i]) : NULL;
      if (factor && factor->id < joiner->old_count &&
          shape_same_set(&dot->attr->over, &seams->own[i]) && total_of(joiner, dot) == total) {
        terms[i] = dot;
        factors->parts[i] = factor;
      }
    }
    if (!terms[i] || !parts_fit(factors->parts[0], seams->own, factors->parts[i], &seams->own[i]))
      return false;
  }
  return all_fit(joiner, seams, terms) && factors_are_cheap(joiner, factors, leader);
}

static void join_sums(Joiner *joiner, const Joint *weights, bool *dropped) {
  const Seams *seams = weights->seams;
  const NodeList *leaders = &joiner->users[weights->parts[0]->id];
  for (int first = 0; first < leaders->count; first++) {
    Node *terms[MOST_PARTS] = {0};
    Joint factors = {.seams = seams};
    if (leaders->items[first]->region != REGION_BACKWARD ||
        !is_open_matmul(joiner, leaders->items[first]) ||
        !find_terms(joiner, weights, leaders->items[first], terms, &factors))
      continue;
    joint_concatenate(joiner, &factors, terms[0]);
    Node *joined = build_joined(joiner, seams, terms, (Node *[]){factors.whole, weights->whole});
    const Node *last = terms[0];
    for (int i = 0; i < seams->count; i++)
      last = terms[i]->id > last->id ? terms[i] : last;
    for (int i = 0; i < seams->count; i++) {
      if (terms[i] != last)
        drop_term(joiner, dropped, terms[i]);
      joiner->replacements[terms[i]->id] = joined;
    }
    join_fans(joiner, &factors, true);
    read_from_whole(joiner, &factors, true);
  }
}

void join_matmuls(Module *module, Arena *scratch) {
  Joiner joiner = joiner_start(module, scratch);
  bool *is_joined = ARENA_ARRAY(scratch, bool, joiner.old_count);
  bool *dropped = ARENA_ARRAY(scratch, bool, joiner.old_count);
  JointList joints = {0};
  for (int id = 0; id < joiner.old_count; id++) {
    const Node *x = module->nodes.items[id];
    for (int i = 0; x->region == REGION_FORWARD && i < joiner.users[id].count; i++) {
      Joint *joint = gather_weights(&joiner, is_joined, x, i);
      if (joint)
        LIST_PUSH(scratch, joints, joint);
    }
  }
  for (int i = 0; i < joints.count; i++) {
    join_fans(&joiner, joints.items[i], false);
    join_sums(&joiner, joints.items[i], dropped);
    read_from_whole(&joiner, joints.items[i], false);
  }
  joiner_finish(&joiner);
}
