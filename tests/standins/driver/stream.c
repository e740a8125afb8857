// Streams and events: queues that advance only while the host waits, by a fixed priority.
#include <stdlib.h>

#include "driver.h"

struct CUstream_st {
  bool open;
  Work *first, *last;
  uint64_t queued, done; // these go on counting when the slot is reused, so old marks stay reached
};

// When the latest record of an event was reached. The event holds it, and so do queued records.
typedef struct {
  int holders;
  double seconds;
} Stamp;

struct CUevent_st {
  Mark mark;
  Stamp *stamp; // NULL if timing is disabled
};

typedef struct {
  Work work;
  Stamp *stamp;
} Stamping;

static double device_seconds;

void standin_spend(double seconds) {
  device_seconds += seconds;
}

typedef struct {
  Work work;
  Mark mark;
} Wait;

static struct CUstream_st streams[MAX_STREAMS] = {{.open = true}}; // the first is the NULL stream

static CUstream resolve(CUstream stream) {
  return stream ? stream : streams;
}
int stream_number(CUstream stream) {
  return (int)(resolve(stream) - streams);
}
Mark stream_end(CUstream stream) {
  return (Mark){resolve(stream), .position = resolve(stream)->queued};
}
static bool reached(Mark mark) {
  return !mark.stream || mark.stream->done >= mark.position;
}

CUresult standin_check_stream(CUstream stream) {
  STANDIN_TRY(standin_check_context());
  uintptr_t offset = (uintptr_t)resolve(stream) - (uintptr_t)streams;
  if (offset >= sizeof streams || !resolve(stream)->open)
    return standin_reject(CUDA_ERROR_INVALID_HANDLE, "%p is no open stream", (void *)stream);
  return capture_check(stream);
}

void standin_enqueue(CUstream stream, Work *work) {
  if (standin_capture_of(stream)) {
    capture_add(stream, work);
    return;
  }
  if (work->begin)
    work->begin(work);
  stream = resolve(stream);
  *(stream->first ? &stream->last->next : &stream->first) = work;
  stream->last = work;
  stream->queued++;
}

static CUresult run_fault(Work *work) {
  (void)work;
  return CUDA_ERROR_ILLEGAL_ADDRESS;
}

void standin_enqueue_fault(CUstream stream) {
  Work *work = standin_allocate(sizeof *work);
  work->run = run_fault;
  standin_enqueue(stream, work);
}

static void retire(CUstream stream) {
  Work *work = stream->first;
  stream->first = work->next;
  stream->done++;
  free(work);
}

// Finishes one piece of work, on the first stream that can.
static CUresult advance(bool reversed) {
  for (int i = 0; i < MAX_STREAMS; i++) {
    CUstream stream = &streams[reversed ? MAX_STREAMS - 1 - i : i];
    CUresult status = stream->first ? stream->first->run(stream->first) : CUDA_ERROR_NOT_READY;
    if (status == CUDA_ERROR_NOT_READY)
      continue;
    retire(stream);
    standin_spend(1e-6);
    return status ? context_fail(status) : CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_READY;
}

// A poll that finds all streams blocked sleeps too, so that a loop of polls does not spin.
static CUresult poll_mark(Mark mark) {
  bool reversed = standin_setting_is("MLC_STANDIN_PRIORITY", "reverse");
  CUresult status = CUDA_SUCCESS;
  while (!status && !reached(mark))
    status = advance(reversed);
  for (int i = 0; i < MAX_STREAMS && status == CUDA_ERROR_NOT_READY; i++)
    if (streams[i].first && streams[i].first->sleep)
      streams[i].first->sleep(streams[i].first);
  return status;
}

CUresult mark_await(Mark mark) {
  CUresult status;
  do
    status = poll_mark(mark);
  while (status == CUDA_ERROR_NOT_READY);
  return status;
}

CUresult streams_finish(void) {
  STANDIN_TRY(standin_check_no_capture("waiting for the device"));
  for (int i = 0; i < MAX_STREAMS; i++)
    STANDIN_TRY(mark_await(stream_end(&streams[i])));
  return CUDA_SUCCESS;
}

void streams_discard(void) {
  for (int i = 0; i < MAX_STREAMS; i++) {
    while (streams[i].first)
      retire(&streams[i]);
    streams[i].open = i == 0;
  }
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  STANDIN_TRY(standin_check_context());
  if (flags != CU_STREAM_NON_BLOCKING)
    return standin_reject(CUDA_ERROR_NOT_SUPPORTED, "only non-blocking streams are simulated");
  for (int i = 0; i < MAX_STREAMS; i++)
    if (!streams[i].open && !streams[i].first) {
      streams[i].open = true;
      *stream = &streams[i];
      return CUDA_SUCCESS;
    }
  return standin_reject(CUDA_ERROR_OUT_OF_MEMORY, "more than %d streams", MAX_STREAMS);
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  (void)priority; // only a hint, on which no result may depend
  STANDIN_TRY(standin_take_memory(__func__));
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
  STANDIN_TRY(standin_check_stream(stream));
  if (!stream)
    return CUDA_ERROR_INVALID_HANDLE;
  stream->open = false;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  STANDIN_TRY(standin_check_stream(stream));
  STANDIN_TRY(standin_check_no_capture("asking after a stream"));
  return poll_mark(stream_end(stream));
}

CUresult cuStreamSynchronize(CUstream stream) {
  STANDIN_TRY(standin_check_stream(stream));
  STANDIN_TRY(standin_check_no_capture("waiting for a stream"));
  return mark_await(stream_end(stream));
}

static CUresult check_event(CUevent event) {
  STANDIN_TRY(standin_check_context());
  return event ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// For the calls with which the host looks at an event.
static CUresult check_real_event(CUevent event) {
  STANDIN_TRY(check_event(event));
  if (event->mark.capture)
    return capture_refuse(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
  return standin_check_no_capture("asking after an event");
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  STANDIN_TRY(standin_check_context());
  if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING))
    return CUDA_ERROR_INVALID_VALUE;
  STANDIN_TRY(standin_take_memory(__func__));
  *event = standin_allocate(sizeof **event);
  if (!(flags & CU_EVENT_DISABLE_TIMING)) {
    (*event)->stamp = standin_allocate(sizeof(Stamp));
    (*event)->stamp->holders = 1;
  }
  return CUDA_SUCCESS;
}

static void release(Stamp *stamp) {
  if (stamp && !--stamp->holders)
    free(stamp);
}

static CUresult run_stamping(Work *work) {
  Stamp *stamp = ((Stamping *)work)->stamp;
  stamp->seconds = device_seconds;
  release(stamp);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  CUresult status = check_event(event);
  release(event ? event->stamp : NULL);
  free(event);
  return status;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  STANDIN_TRY(check_event(event));
  STANDIN_TRY(standin_check_stream(stream));
  if (standin_capture_of(stream)) {
    event->mark = capture_mark(stream);
    return CUDA_SUCCESS;
  }
  if (event->stamp) {
    Stamping *stamping = standin_allocate(sizeof *stamping);
    *stamping = (Stamping){{.run = run_stamping}, event->stamp};
    event->stamp->holders++;
    standin_enqueue(stream, &stamping->work);
  }
  event->mark = stream_end(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  STANDIN_TRY(check_real_event(start));
  STANDIN_TRY(check_real_event(end));
  if (!start->stamp || !end->stamp || !start->mark.stream || !end->mark.stream)
    return CUDA_ERROR_INVALID_HANDLE;
  if (!reached(start->mark) || !reached(end->mark))
    return CUDA_ERROR_NOT_READY;
  *milliseconds = (float)(1000 * (end->stamp->seconds - start->stamp->seconds));
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  STANDIN_TRY(check_real_event(event));
  return poll_mark(event->mark);
}

static CUresult run_wait(Work *work) {
  return reached(((Wait *)work)->mark) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

void stream_wait(CUstream stream, Mark mark) {
  Wait *wait = standin_allocate(sizeof *wait);
  *wait = (Wait){{.run = run_wait}, mark};
  standin_enqueue(stream, &wait->work);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  STANDIN_TRY(check_event(event));
  STANDIN_TRY(standin_check_stream(stream));
  if (flags)
    return CUDA_ERROR_INVALID_VALUE;
  if (event->mark.capture || standin_capture_of(stream))
    return capture_wait(stream, event->mark);
  stream_wait(stream, event->mark);
  return CUDA_SUCCESS;
}
