// The messages of an all-to-all, which are the same for every back end.
#ifndef MLC_RUNTIME_SUPPORT_MESSAGES_H
#define MLC_RUNTIME_SUPPORT_MESSAGES_H

#include "runtime/mlc_program.h"
#include "runtime/support/numbers.h"

// Whether a collective's `rows` are those of its source, and not of its result.
static inline bool interleaves_source(const MlcTask *task) {
  return task->kind == MLC_TASK_REDUCE_SCATTER || task->sent_rows > 1;
}

// From one rank to another. They have the same size.
static inline int64_t message_count(const MlcTask *task) {
  return task->rows > 1 ? 1 : max(max(task->sent_rows, task->received_rows), 1);
}

// In elements: where a message to or from the member lies, in the source or the destination.
static inline int64_t message_offset(const MlcTask *task, bool is_send, int members, int member,
                                     int64_t message) {
  int64_t length = task->count / message_count(task);
  bool is_interleaved = (is_send ? task->sent_rows : task->received_rows) > 1;
  return is_interleaved ? (message * members + member) * length
                        : member * task->count + message * length;
}

#endif
