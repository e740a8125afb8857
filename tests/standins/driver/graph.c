// Stream capture and graphs. A capture lists its work and its waits in the order of the calls. A
// launch queues that list again, on a stream for each one that took part, so the work keeps the
// arguments that it was captured with, and is ordered by the captured waits alone.
#include <stdlib.h>

#include "driver.h"

enum { DEFAULT_MAX_ENTRIES = 1 << 30, ENTRIES_BEFORE_SPOILING = 30 };

typedef struct {
  int stream;
  Work *work;  // or NULL, for a wait
  int awaited; // an entry, from 1; 0 for the start of the graph
} Entry;

// The executable graphs share their graph's entries.
struct CUgraph_st {
  int holders, origin;
  bool takes_part[MAX_STREAMS];
  Entry *entries;
  int count, capacity;
};

struct CUgraphExec_st {
  CUgraphExec next;
  CUgraph graph;
  Mark last_launch;
};

typedef struct {
  Work work;
  Work *captured;
} Proxy;

static struct {
  CUgraph graph; // NULL while there is none
  uint64_t number;
  bool is_spoilt;
  int latest[MAX_STREAMS]; // each stream's last entry, from 1
} capture;

static CUgraphExec executables;

uint64_t standin_capture_of(CUstream stream) {
  return capture.graph && capture.graph->takes_part[stream_number(stream)] ? capture.number : 0;
}

CUresult capture_refuse(CUresult status, const char *why) {
  capture.is_spoilt = true;
  return standin_reject(status, "%s", why);
}

CUresult standin_check_no_capture(const char *what) {
  if (!capture.graph)
    return CUDA_SUCCESS;
  capture.is_spoilt = true;
  return standin_reject(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "%s is not allowed in a capture",
                        what);
}

CUresult capture_check(CUstream stream) {
  return standin_capture_of(stream) && capture.is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                                         : CUDA_SUCCESS;
}

// Only on odd devices, so that the ranks have to agree.
static bool is_told_to_fail(const char *how) {
  return context_device() % 2 && standin_setting_is("MLC_STANDIN_CAPTURE", how);
}

static void add_entry(Entry entry) {
  CUgraph graph = capture.graph;
  if (graph->count == graph->capacity) {
    Entry *old = graph->entries;
    graph->capacity = 2 * graph->capacity + 64;
    graph->entries = standin_allocate(graph->capacity * sizeof entry);
    if (old)
      memcpy(graph->entries, old, graph->count * sizeof entry);
    free(old);
  }
  graph->entries[graph->count++] = entry;
  graph->takes_part[entry.stream] = true;
  capture.latest[entry.stream] = graph->count;
  capture.is_spoilt |= graph->count == ENTRIES_BEFORE_SPOILING && is_told_to_fail("spoilt");
}

void capture_add(CUstream stream, Work *work) {
  add_entry((Entry){stream_number(stream), .work = work});
}

Mark capture_mark(CUstream stream) {
  return (Mark){stream, capture.latest[stream_number(stream)], capture.number};
}

CUresult capture_wait(CUstream stream, Mark mark) {
  if (!mark.stream)
    return CUDA_SUCCESS;
  if (!mark.capture)
    return capture_refuse(CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                          "a captured stream waits for an event from outside the capture");
  if (!capture.graph || mark.capture != capture.number)
    return capture_refuse(CUDA_ERROR_INVALID_VALUE, "the event is from a capture that has ended");
  add_entry((Entry){stream_number(stream), .awaited = (int)mark.position});
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  STANDIN_TRY(standin_check_stream(stream));
  if (!stream)
    return standin_reject(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the NULL stream cannot capture");
  if (is_told_to_fail("refused"))
    return CUDA_ERROR_NOT_SUPPORTED;
  if (capture.graph || mode == CU_STREAM_CAPTURE_MODE_RELAXED)
    return standin_reject(CUDA_ERROR_ILLEGAL_STATE, "one strict capture at a time is simulated");
  capture.graph = standin_allocate(sizeof *capture.graph);
  *capture.graph = (struct CUgraph_st){.holders = 1, .origin = stream_number(stream)};
  capture.graph->takes_part[capture.graph->origin] = true;
  capture.number++;
  capture.is_spoilt = false;
  memset(capture.latest, 0, sizeof capture.latest);
  return CUDA_SUCCESS;
}

// Whether every entry comes before the origin's last.
static bool all_have_joined(const struct CUgraph_st *graph) {
  int joined[MAX_STREAMS] = {0}; // up to this entry
  joined[graph->origin] = graph->count;
  for (int number = graph->count; number > 0; number--) {
    const Entry *entry = &graph->entries[number - 1];
    if (number > joined[entry->stream])
      return false;
    int *other = entry->awaited ? &joined[graph->entries[entry->awaited - 1].stream] : NULL;
    if (other && *other < entry->awaited)
      *other = entry->awaited;
  }
  return true;
}

CUresult cuGraphDestroy(CUgraph graph) {
  if (!graph)
    return CUDA_ERROR_INVALID_VALUE;
  if (--graph->holders)
    return CUDA_SUCCESS;
  for (int i = 0; i < graph->count; i++)
    free(graph->entries[i].work);
  free(graph->entries);
  free(graph);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *result) {
  STANDIN_TRY(standin_check_context());
  *result = NULL;
  if (!standin_capture_of(stream))
    return standin_reject(CUDA_ERROR_ILLEGAL_STATE, "the stream is in no capture");
  CUgraph graph = capture.graph;
  if (stream_number(stream) != graph->origin)
    return capture_refuse(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
                          "the capture began on another stream");
  capture.graph = NULL;
  CUresult status = capture.is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  if (!status && !all_have_joined(graph))
    status = standin_reject(CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
                            "a stream has not joined the capture's own");
  if (status)
    cuGraphDestroy(graph);
  else
    *result = graph;
  return status;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *result, CUgraph graph, unsigned long long flags) {
  STANDIN_TRY(standin_check_context());
  if (!graph || flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)
    return CUDA_ERROR_INVALID_VALUE;
  if (graph->count > setting_number("MLC_STANDIN_GRAPH_NODES", DEFAULT_MAX_ENTRIES))
    return CUDA_ERROR_OUT_OF_MEMORY;
  STANDIN_TRY(standin_take_memory(__func__));
  CUgraphExec executable = *result = standin_allocate(sizeof *executable);
  *executable = (struct CUgraphExec_st){executables, .graph = graph};
  executables = executable;
  graph->holders++;
  return CUDA_SUCCESS;
}

static CUresult run_proxy(Work *work) {
  Work *captured = ((Proxy *)work)->captured;
  return captured->run(captured);
}

static void sleep_on_proxy(Work *work) {
  Work *captured = ((Proxy *)work)->captured;
  captured->sleep(captured);
}

static void queue_again(CUstream stream, Work *captured) {
  Proxy *proxy = standin_allocate(sizeof *proxy);
  *proxy = (Proxy){{run_proxy, .sleep = captured->sleep ? sleep_on_proxy : NULL}, captured};
  if (captured->begin)
    captured->begin(captured);
  standin_enqueue(stream, &proxy->work);
}

// A launch waits for the one before, since the two would share their work's state.
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  STANDIN_TRY(standin_check_stream(stream));
  STANDIN_TRY(standin_check_no_capture("launching a graph"));
  if (!executable)
    return CUDA_ERROR_INVALID_VALUE;
  if (!executable->last_launch.stream) // it is uploaded now
    STANDIN_TRY(standin_take_memory(__func__));
  STANDIN_TRY(mark_await(executable->last_launch));
  const struct CUgraph_st *graph = executable->graph;
  CUstream lanes[MAX_STREAMS] = {0};
  lanes[graph->origin] = stream;
  for (int i = 0; i < MAX_STREAMS; i++)
    if (graph->takes_part[i] && i != graph->origin)
      STANDIN_TRY(cuStreamCreate(&lanes[i], CU_STREAM_NON_BLOCKING));
  Mark *marks = standin_allocate((graph->count + 1) * sizeof *marks);
  marks[0] = stream_end(stream);
  for (int i = 0; i < graph->count; i++) {
    const Entry *entry = &graph->entries[i];
    if (entry->work)
      queue_again(lanes[entry->stream], entry->work);
    else
      stream_wait(lanes[entry->stream], marks[entry->awaited]);
    marks[i + 1] = stream_end(lanes[entry->stream]);
  }
  free(marks);
  executable->last_launch = stream_end(stream);
  for (int i = 0; i < MAX_STREAMS; i++)
    if (lanes[i] && i != graph->origin)
      STANDIN_TRY(cuStreamDestroy(lanes[i]));
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  CUgraphExec *link = &executables;
  while (*link && *link != executable)
    link = &(*link)->next;
  if (!*link)
    return CUDA_ERROR_INVALID_VALUE;
  STANDIN_TRY(standin_check_context());
  STANDIN_TRY(mark_await(executable->last_launch));
  *link = executable->next;
  cuGraphDestroy(executable->graph);
  free(executable);
  return CUDA_SUCCESS;
}

bool standin_graphs_hold(bool (*uses)(const Work *work, const void *object), const void *object) {
  for (CUgraphExec at = executables; at; at = at->next)
    for (int i = 0; i < at->graph->count; i++)
      if (at->graph->entries[i].work && uses(at->graph->entries[i].work, object))
        return true;
  return false;
}
