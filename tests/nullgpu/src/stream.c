/* Streams, events, host functions and stream capture.
 *
 * Streams and events hold positions on a timeline. Kernels take no time; only
 * nullgpu_busy() and host functions keep a stream busy.
 */
#include "timeline.h"

enum { STREAM_MAGIC = 0x5354524d, EVENT_MAGIC = 0x45564e54 };
enum { STREAM_NON_BLOCKING = 1, EVENT_DISABLE_TIMING = 2 };
enum { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };

struct Event {
    uint32_t magic;
    unsigned flags;
    Device *device;
    Position position;  /* complete once this is reached */
    uint64_t timestamp; /* when it was last recorded, or 0 */
    uint64_t capture;
};

typedef struct Capture {
    uint64_t id;
    Stream *origin;
    int mode;
    pthread_t thread;
    struct Capture *next;
} Capture;

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static Capture *captures;
static uint64_t next_id = MAX_DEVICES + 1;
static _Thread_local int capture_mode = CAPTURE_GLOBAL;

static const Timeline *timeline(void) { return switches.ordered_work ? &graph_timeline : &clock_timeline; }
static Position join(Position a, Position b) { return timeline()->join(a, b); }
static bool reached(Position position) { return timeline()->reached(position); }

/* Waits, and then reports whether the device failed meanwhile. */
static int wait_for(Position position, Device *device) {
    timeline()->wait_for(position);
    return device->fault;
}

/* Where work submitted to the stream now would start. The default stream and
 * the blocking streams wait for each other, as the legacy default stream does. */
static Position tail(const Stream *stream) {
    const Stream *legacy = &stream->device->default_stream;
    Position position = stream->busy_until;
    if (stream != legacy)
        return stream->flags & STREAM_NON_BLOCKING ? position : join(position, legacy->busy_until);
    for (const Stream *other = legacy->next; other; other = other->next)
        if (!(other->flags & STREAM_NON_BLOCKING)) position = join(position, other->busy_until);
    return position;
}

static void advance(Stream *stream, Position position) {
    stream->busy_until = join(stream->busy_until, position);
    stream->device->busy_until = join(stream->device->busy_until, position);
}

static int create_stream(Stream **out, Device *device, unsigned flags, int priority) {
    Stream *stream = malloc(sizeof *stream);
    if (!stream) return OUT_OF_MEMORY;
    LOCKED;
    *stream = (Stream){.magic = STREAM_MAGIC, .flags = flags, .priority = priority, .device = device,
                       .id = next_id++, .next = device->default_stream.next};
    *out = device->default_stream.next = stream;
    return OK;
}

/* Handles 0 and 1 (legacy) name the default stream. So does 2 (per-thread), unless switched. */
static int resolve(Stream **stream, Device *device, const char *call) {
    static _Thread_local Stream *own[MAX_DEVICES];
    if ((uintptr_t)*stream > 2) {
        if ((*stream)->magic != STREAM_MAGIC) return misuse(INVALID_HANDLE, call, "not a live stream");
    } else if (!device) {
        return misuse(INVALID_CONTEXT, call, "no current context");
    } else if ((uintptr_t)*stream == 2 && switches.per_thread_streams) {
        if (!own[device->ordinal]) TRY(create_stream(&own[device->ordinal], device, 0, 0));
        *stream = own[device->ordinal];
    } else {
        *stream = &device->default_stream;
    }
    return (*stream)->device->fault;
}
#define RESOLVE(stream) TRY(resolve(&stream, current, __func__))
#define CHECK_EVENT(event) \
    TRY(event && event->magic == EVENT_MAGIC ? event->device->fault \
                                             : misuse(INVALID_HANDLE, __func__, "not a live event"))

/* Queues `milliseconds` of work on a stream (NULL: the device's default stream). */
API int nullgpu_busy(int ordinal, Stream *stream, double milliseconds) {
    if (!valid_device(ordinal)) return INVALID_DEVICE;
    TRY(resolve(&stream, &devices[ordinal], __func__));
    if (stream->device->ordinal != ordinal || !(milliseconds >= 0 && milliseconds < 1e12))
        return INVALID_VALUE;
    LOCKED;
    advance(stream, timeline()->delay(tail(stream), milliseconds * 1e6));
    return OK;
}

/* Waits for the work queued so far on all of a device's streams. */
void wait_until_idle(Device *device) {
    LOCKED;
    wait_for(device->busy_until, device);
}

API int cuCtxSynchronize_v2(Device *context) {
    if (!context) { NEED_CONTEXT(); context = current; }
    LOCKED;
    for (Capture *capture = captures; capture; capture = capture->next)
        if (capture->origin->device == context)
            return misuse(CAPTURE_UNSUPPORTED, __func__, "a stream of this device is capturing");
    context->count.device_syncs++;
    return wait_for(context->busy_until, context);
}
API int cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

/* ---- Streams ---- */

API int cuStreamCreateWithPriority(Stream **out, unsigned flags, int priority) {
    NEED_CONTEXT();
    return create_stream(out, current, flags, priority);
}
API int cuStreamCreate(Stream **out, unsigned flags) { return cuStreamCreateWithPriority(out, flags, 0); }

/* The record is kept, so that a later use of the handle is always caught. */
API int cuStreamDestroy_v2(Stream *stream) {
    if ((uintptr_t)stream <= 2) return misuse(INVALID_HANDLE, __func__, "the default stream");
    LOCKED;
    RESOLVE(stream);
    Stream **link = &stream->device->default_stream.next;
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
    stream->magic = 0;
    return OK;
}

API int cuStreamGetPriority(Stream *stream, int *out) { RESOLVE(stream); *out = stream->priority; return OK; }
API int cuStreamGetFlags(Stream *stream, unsigned *out) { RESOLVE(stream); *out = stream->flags; return OK; }
API int cuStreamGetId(Stream *stream, uint64_t *out) { RESOLVE(stream); *out = stream->id; return OK; }
API int cuStreamGetCtx(Stream *stream, Device **out) { RESOLVE(stream); *out = stream->device; return OK; }
API int cuStreamGetDevice(Stream *stream, int *out) { RESOLVE(stream); *out = stream->device->ordinal; return OK; }

API int cuStreamQuery(Stream *stream) {
    RESOLVE(stream);
    if (stream->capture) return misuse(CAPTURE_UNSUPPORTED, __func__, "stream is capturing");
    LOCKED;
    return reached(tail(stream)) ? OK : NOT_READY;
}

API int cuStreamSynchronize(Stream *stream) {
    RESOLVE(stream);
    if (stream->capture) return misuse(CAPTURE_UNSUPPORTED, __func__, "stream is capturing");
    stream->device->count.stream_syncs++;
    LOCKED;
    return wait_for(tail(stream), stream->device);
}

static Capture *find_capture(uint64_t id) {
    Capture *capture = captures;
    while (capture && capture->id != id) capture = capture->next;
    return capture;
}

API int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    (void)flags;
    RESOLVE(stream);
    CHECK_EVENT(event);
    LOCKED;
    if (find_capture(event->capture)) stream->capture = event->capture; /* joins the capture */
    else advance(stream, event->position);
    return OK;
}

/* ---- Events ---- */

API int cuEventCreate(Event **out, unsigned flags) {
    NEED_CONTEXT();
    if (!(*out = malloc(sizeof **out))) return OUT_OF_MEMORY;
    **out = (Event){.magic = EVENT_MAGIC, .flags = flags, .device = current};
    return OK;
}

API int cuEventDestroy_v2(Event *event) {
    CHECK_EVENT(event);
    explicit_bzero(event, sizeof *event);
    free(event);
    return OK;
}

API int cuEventRecord(Event *event, Stream *stream) {
    RESOLVE(stream);
    CHECK_EVENT(event);
    if (event->device != stream->device)
        return misuse(INVALID_HANDLE, __func__, "event and stream are on different devices");
    event->device->count.event_records++;
    LOCKED;
    event->capture = stream->capture;
    event->position = tail(stream);
    event->timestamp = now();
    return OK;
}
ALIAS(cuEventRecordWithFlags, cuEventRecord);

/* Captures the work queued so far on all of a device's streams, without waiting for it. */
API int cuCtxRecordEvent(Device *context, Event *event) {
    if (!context) { NEED_CONTEXT(); context = current; }
    CHECK_EVENT(event);
    if (event->device != context) return misuse(INVALID_HANDLE, __func__, "event of another device");
    LOCKED;
    for (Capture *capture = captures; capture; capture = capture->next)
        if (capture->origin->device == context)
            return misuse(CAPTURE_UNSUPPORTED, __func__, "a stream of this device is capturing");
    context->count.event_records++;
    event->capture = 0;
    event->position = context->busy_until;
    event->timestamp = now();
    return OK;
}

API int cuEventQuery(Event *event) {
    CHECK_EVENT(event);
    event->device->count.event_queries++;
    LOCKED;
    if (find_capture(event->capture)) return misuse(CAPTURED_EVENT, __func__, "event is being captured");
    return reached(event->position) ? OK : NOT_READY;
}

API int cuEventSynchronize(Event *event) {
    CHECK_EVENT(event);
    event->device->count.event_syncs++;
    LOCKED;
    if (find_capture(event->capture)) return misuse(CAPTURED_EVENT, __func__, "event is being captured");
    return wait_for(event->position, event->device);
}

static uint64_t end_time(const Event *event) {
    return later(event->timestamp, timeline()->reached_at(event->position));
}

API int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    CHECK_EVENT(start);
    CHECK_EVENT(end);
    LOCKED;
    if (!start->timestamp || !end->timestamp || (start->flags | end->flags) & EVENT_DISABLE_TIMING)
        return INVALID_HANDLE;
    if (!reached(start->position) || !reached(end->position)) return NOT_READY;
    *milliseconds = (int64_t)(end_time(end) - end_time(start)) / 1e6;
    return OK;
}
ALIAS(cuEventElapsedTime_v2, cuEventElapsedTime);

/* ---- Host functions ---- */

API int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    RESOLVE(stream);
    if (stream->capture) return OK; /* graphs replay nothing */
    LOCKED;
    Position position = timeline()->call(tail(stream), stream->device, function, argument);
    if (!position) return OUT_OF_MEMORY;
    advance(stream, position);
    return OK;
}

/* ---- Stream capture: the status is tracked, the graph stays empty ---- */

API int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return OK;
}

/* The rule for "potentially unsafe" calls, such as cuMemAlloc, during a capture. */
int refuse_during_capture(const char *call) {
    if (capture_mode == CAPTURE_RELAXED) return OK;
    LOCKED;
    for (Capture *capture = captures; capture; capture = capture->next) {
        bool forbids = pthread_equal(capture->thread, pthread_self())
                           ? capture->mode != CAPTURE_RELAXED
                           : capture->mode == CAPTURE_GLOBAL && capture_mode == CAPTURE_GLOBAL;
        if (forbids) return misuse(CAPTURE_UNSUPPORTED, call, "not allowed during a stream capture");
    }
    return OK;
}

API int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    if ((uintptr_t)stream <= 2) return misuse(CAPTURE_UNSUPPORTED, __func__, "the default stream");
    RESOLVE(stream);
    LOCKED;
    if (stream->capture) return misuse(ILLEGAL_STATE, __func__, "already capturing");
    Capture *capture = malloc(sizeof *capture);
    if (!capture) return OUT_OF_MEMORY;
    *capture = (Capture){next_id++, stream, mode, pthread_self(), captures};
    captures = capture;
    stream->capture = capture->id;
    return OK;
}

API int cuStreamEndCapture(Stream *stream, void **graph) {
    RESOLVE(stream);
    LOCKED;
    Capture **link = &captures;
    while (*link && (*link)->origin != stream) link = &(*link)->next;
    Capture *capture = *link;
    if (!capture) return misuse(ILLEGAL_STATE, __func__, "no capture began on this stream");
    for (int i = 0; i < device_count; i++)
        for (Stream *member = &devices[i].default_stream; member; member = member->next)
            if (member->capture == capture->id) member->capture = 0;
    if (graph) *graph = (void *)capture->id;
    *link = capture->next;
    free(capture);
    return OK;
}

API int cuStreamGetCaptureInfo_v3(Stream *stream, int *status, uint64_t *id, void **graph,
                                  void **dependencies, void **edges, size_t *count) {
    RESOLVE(stream);
    uint64_t capture = stream->capture;
    *status = capture != 0;
    if (id) *id = capture;
    if (graph) *graph = (void *)capture;
    if (dependencies) *dependencies = NULL;
    if (edges) *edges = NULL;
    if (count) *count = 0;
    return OK;
}

API int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *id, void **graph,
                                  void **dependencies, size_t *count) {
    return cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, NULL, count);
}

API int cuStreamIsCapturing(Stream *stream, int *status) {
    return cuStreamGetCaptureInfo_v3(stream, status, NULL, NULL, NULL, NULL, NULL);
}
