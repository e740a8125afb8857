// Captures a step as a CUDA graph, and replays it. The capture begins on the compute stream, and
// the other streams branch off from it at the start and join it at the end.
#include "runtime/cuda/device.h"

static bool follow(Device *device, MlcStream follower, MlcStream leader) {
  CUevent event = device->graphs.junction;
  return DRIVER(device, cuEventRecord, event, device->streams[leader]) &&
         DRIVER(device, cuStreamWaitEvent, device->streams[follower], event, 0);
}

static bool prepare(Device *device, int64_t inbox_bytes) {
  Graphs *graphs = &device->graphs;
  return graphs->inbox ||
         (DRIVER(device, cuEventCreate, &graphs->junction, CU_EVENT_DISABLE_TIMING) &&
          DRIVER(device, cuMemAllocHost, &graphs->inbox, inbox_bytes ? inbox_bytes : 1));
}

// The mode leaves other threads alone, and NCCL has some that call the driver.
bool graphs_begin(Device *device, int64_t inbox_bytes, char **inbox, Failure *cause) {
  Graphs *graphs = &device->graphs;
  graphs->rank_failure = device->setup.failure;
  device->setup.failure = cause;
  bool ok = graphs->is_capturing =
      prepare(device, inbox_bytes) &&
      DRIVER(device, cuStreamBeginCapture, device->streams[MLC_STREAM_COMPUTE],
             CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  for (MlcStream stream = MLC_STREAM_COMPUTE + 1; stream < MLC_STREAMS && ok; stream++)
    ok = follow(device, stream, MLC_STREAM_COMPUTE);
  *inbox = graphs->inbox;
  return ok;
}

// Even a capture that is spoilt must be ended, which releases all its streams.
static CUgraph end_capture(Device *device) {
  CUgraph graph = NULL;
  device->graphs.is_capturing = false;
  for (MlcStream stream = MLC_STREAM_COMPUTE + 1; stream < MLC_STREAMS; stream++)
    follow(device, MLC_STREAM_COMPUTE, stream);
  return DRIVER(device, cuStreamEndCapture, device->streams[MLC_STREAM_COMPUTE], &graph) ? graph
                                                                                         : NULL;
}

// Without the flag, communication would lose its stream's priority.
static void instantiate(Device *device, CUgraph graph, int number) {
  CUgraphExec step = NULL;
  CUresult status = device->nvidia.cuGraphInstantiateWithFlags(
      &step, graph, CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
  if (status == CUDA_ERROR_OUT_OF_MEMORY)
    failure_set(device->setup.failure,
                "a GPU has no room for the step's graph; a smaller --memory would make room");
  else if (nvidia_check(&device->nvidia, LIBRARY_DRIVER, status, "cuGraphInstantiateWithFlags",
                        device->setup.failure))
    device->graphs.steps[number] = step;
}

bool graphs_end(Device *device, int number) {
  const Failure *cause = device->setup.failure;
  CUgraph graph = device->graphs.is_capturing ? end_capture(device) : NULL;
  if (!has_failed(cause))
    instantiate(device, graph, number);
  if (graph)
    device->nvidia.cuGraphDestroy(graph);
  device->setup.failure = device->graphs.rank_failure;
  return !has_failed(cause);
}

bool graphs_replay(Device *device, int number) {
  return DRIVER(device, cuGraphLaunch, device->graphs.steps[number],
                device->streams[MLC_STREAM_COMPUTE]);
}

void graphs_destroy(Device *device) {
  const Graphs *graphs = &device->graphs;
  for (int i = 0; i < MAX_GRAPHS; i++)
    if (graphs->steps[i])
      device->nvidia.cuGraphExecDestroy(graphs->steps[i]);
  if (graphs->junction)
    device->nvidia.cuEventDestroy(graphs->junction);
  if (graphs->inbox)
    device->nvidia.cuMemFreeHost(graphs->inbox);
}
