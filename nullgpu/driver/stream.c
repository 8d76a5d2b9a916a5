/* Streams, events and host functions.
 *
 * Streams and events hold positions on a timeline. Kernels take no time; only
 * nullgpu_busy() and host functions keep a stream busy.
 */
#include "stream.h"

enum { STREAM_MAGIC = 0x5354524d };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static uint64_t next_id = MAX_DEVICES + 1;

static bool reached(Position position) { return timeline()->reached(position); }

/* Waits, and then reports whether the device failed meanwhile. */
static int wait_for(Position position, Device *device) {
    timeline()->wait_for(position);
    return device->fault;
}

/* The end of the stream's work so far. The default stream and the blocking
 * streams wait for each other, as the legacy default stream does. */
static Position tail(const Stream *stream) {
    const Stream *legacy = &stream->device->default_stream;
    Position position = stream->busy_until;
    if (stream != legacy)
        return stream->flags & STREAM_NON_BLOCKING ? position : join(position, legacy->busy_until);
    for (const Stream *other = legacy->next; other; other = other->next)
        if (!(other->flags & STREAM_NON_BLOCKING)) position = join(position, other->busy_until);
    return position;
}

/* Where work submitted to the stream now would start. */
Position next_start(const Stream *stream) {
    return stream->queue ? join(tail(stream), stream->queue->busy_until) : tail(stream);
}

Position run_after(Position position, Device *device, Work work) {
    if (work.pending) ++*work.pending;
    return timeline()->call(position, device, work.function, work.argument);
}

void advance(Stream *stream, Position position) {
    if (stream->queue) stream->queue->busy_until = join(stream->queue->busy_until, position);
    stream->busy_until = join(stream->busy_until, position);
    stream->device->busy_until = join(stream->device->busy_until, position);
}

/* HIP gives a stream the least used queue of its priority. The default stream has the first. */
static void assign_queue(Stream *stream) {
    Queue *queues = stream->device->queues[1 + (stream->priority > 0) - (stream->priority < 0)];
    stream->queue = queues;
    for (int i = 1; i < HIP_QUEUES; i++)
        if (queues[i].streams < stream->queue->streams) stream->queue = &queues[i];
    stream->queue->streams++;
}

static int create_stream(Stream **out, Device *device, unsigned flags, int priority) {
    Stream *stream = malloc(sizeof *stream);
    if (!stream) return OUT_OF_MEMORY;
    LOCKED;
    *stream = (Stream){.magic = STREAM_MAGIC, .flags = flags, .priority = priority, .device = device,
                       .id = next_id++, .next = device->default_stream.next};
    if (HIP && switches.shared_queues) {
        if (!device->default_stream.queue) assign_queue(&device->default_stream);
        assign_queue(stream);
    }
    *out = device->default_stream.next = stream;
    return OK;
}

/* Handles 0 and 1 (legacy) name the default stream. So does 2 (per-thread), unless switched. */
int resolve(Stream **stream, Device *device, const char *call) {
    static _Thread_local Stream *own[MAX_DEVICES];
    if ((uintptr_t)*stream > 2) {
        if ((*stream)->magic != STREAM_MAGIC) return misuse(INVALID_HANDLE, call, "not a live stream");
    } else if (!device) {
        return misuse(INVALID_CONTEXT, call, "no current context");
    } else if (current_green && current_green->device == device) {
        *stream = current_green->default_stream;
    } else if ((uintptr_t)*stream == 2 && switches.per_thread_streams) {
        if (!own[device->ordinal]) TRY(create_stream(&own[device->ordinal], device, 0, 0));
        *stream = own[device->ordinal];
    } else {
        *stream = &device->default_stream;
    }
    return (*stream)->device->fault;
}

static void await_frees(const Device *device) {
    while (device->blocking_frees) pthread_cond_wait(&changed, &lock);
}

/* Queues `milliseconds` of work on a stream (NULL: the device's default stream). */
API int nullgpu_busy(int ordinal, Stream *stream, double milliseconds) {
    if (!valid_device(ordinal)) return INVALID_DEVICE;
    TRY(resolve(&stream, &devices[ordinal], __func__));
    if (stream->device->ordinal != ordinal || !(milliseconds >= 0 && milliseconds < 1e12))
        return INVALID_VALUE;
    LOCKED;
    await_frees(stream->device);
    advance(stream, timeline()->delay(next_start(stream), milliseconds * 1e6));
    return OK;
}

/* Notes that a collective was queued. The 64 latest are told apart. */
int note_collective(Stream *stream) {
    static unsigned count;
    RESOLVE(stream);
    LOCKED;
    uint64_t bit = (uint64_t)1 << count++ % 64;
    for (Stream *each = &stream->device->default_stream; each; each = each->next) each->collectives &= ~bit;
    stream->collectives |= bit, stream->device->collectives |= bit;
    return OK;
}

/* Waits for the work queued so far on all of a device's streams. */
void wait_until_idle(Device *device, bool blocks_launches) {
    LOCKED;
    device->blocking_frees += blocks_launches;
    wait_for(device->busy_until, device);
    device->blocking_frees -= blocks_launches;
    pthread_cond_broadcast(&changed);
}

void wait_for_blocking_streams(Device *device) {
    LOCKED;
    wait_for(tail(&device->default_stream), device);
}

API int cuCtxSynchronize_v2(Device *context) {
    if (!context) { NEED_CONTEXT(); context = current; }
    LOCKED;
    TRY(check_device_wait(context, __func__));
    context->count.device_syncs++;
    note_device_wait(DEVICE_WAIT, context);
    return wait_for(switches.blind_fences ? 0 : context->busy_until, context);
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
    TRY(check_destroy(stream, __func__));
    if (HIP) {
        stream->device->count.implicit_syncs++;
        TRY(wait_for(stream->busy_until, stream->device));
    }
    if (stream->queue) stream->queue->streams--;
    Stream **link = &stream->device->default_stream.next;
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
    stream->magic = 0;
    return OK;
}

int device_of(Stream *stream, Device **out) { RESOLVE(stream); *out = stream->device; return OK; }

#define EXAMINE(stream) RESOLVE(stream); TRY(check_examine(stream, __func__))
API int cuStreamGetPriority(Stream *stream, int *out) { RESOLVE(stream); *out = stream->priority; return OK; }
API int cuStreamGetFlags(Stream *stream, unsigned *out) { EXAMINE(stream); *out = stream->flags; return OK; }
API int cuStreamGetId(Stream *stream, uint64_t *out) { EXAMINE(stream); *out = stream->id; return OK; }
API int cuStreamGetDevice(Stream *stream, int *out) { EXAMINE(stream); *out = stream->device->ordinal; return OK; }

API int cuStreamGetCtx(Stream *stream, Device **out) {
    RESOLVE(stream);
    *out = stream->green ? (Device *)stream->green : stream->device;
    return OK;
}

API int cuStreamGetCtx_v2(Stream *stream, Device **out, Green **green) {
    RESOLVE(stream);
    *out = stream->device, *green = stream->green;
    return OK;
}

API int cuStreamQuery(Stream *stream) {
    RESOLVE(stream);
    LOCKED;
    TRY(check_stream_query(stream, __func__));
    return reached(tail(stream)) ? OK : NOT_READY;
}

API int cuStreamSynchronize(Stream *stream) {
    RESOLVE(stream);
    LOCKED;
    TRY(check_stream_query(stream, __func__));
    stream->device->count.stream_syncs++;
    stream->device->collectives &= ~stream->collectives;
    note_wait(STREAM_WAIT);
    return wait_for(tail(stream), stream->device);
}

/* HIP holds an event's lock while a thread blocks on it. */
static void await_event_lock(const Event *event) {
    while (HIP && event->waiters) pthread_cond_wait(&changed, &lock);
}

API int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    (void)flags;
    RESOLVE(stream);
    CHECK_EVENT(event);
    LOCKED;
    await_event_lock(event);
    adopt_record(event);
    bool captured;
    TRY(capture_wait(stream, event, __func__, &captured));
    if (!captured) advance(stream, event->position), stream->collectives |= event->collectives;
    return OK;
}

/* ---- Green contexts, which last for good and take no notice of their resources ---- */

static _Atomic(Green *) greens;

Green *as_green(const void *context) {
    Green *green = greens;
    while (green && green != context) green = green->next;
    return green;
}

API int cuGreenCtxStreamCreate(Stream **out, Green *green, unsigned flags, int priority) {
    TRY(create_stream(out, green->device, flags, priority));
    (*out)->green = green;
    return OK;
}

API int cuGreenCtxCreate(Green **out, void *resources, int ordinal, unsigned flags) {
    (void)resources, (void)flags;
    if (!valid_device(ordinal)) return INVALID_DEVICE;
    if (!(*out = malloc(sizeof **out))) return OUT_OF_MEMORY;
    (*out)->device = &devices[ordinal];
    TRY(cuGreenCtxStreamCreate(&(*out)->default_stream, *out, STREAM_NON_BLOCKING, 0));
    LOCKED;
    (*out)->next = greens;
    greens = *out;
    return OK;
}

API int cuCtxFromGreenCtx(Green **context, Green *green) { *context = green; return OK; }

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
    TRY(check_use(stream, __func__));
    event->source = stream;
    event->collectives = stream->collectives, event->polls = 0;
    event->capture = stream->capture;
    event->capture_node = stream->capture_node;
    event->position = tail(stream);
    event->timestamp = now();
    publish_record(event);
    return OK;
}
ALIAS(cuEventRecordWithFlags, cuEventRecord);

/* Captures the work queued so far on all of a device's streams, without waiting for it. */
API int cuCtxRecordEvent(Device *context, Event *event) {
    if (!context) { NEED_CONTEXT(); context = current; }
    CHECK_EVENT(event);
    if (event->device != context) return misuse(INVALID_HANDLE, __func__, "event of another device");
    LOCKED;
    TRY(check_device_wait(context, __func__));
    context->count.event_records++;
    event->capture = 0;
    event->position = switches.blind_fences ? 0 : context->busy_until;
    event->timestamp = now();
    publish_record(event);
    return OK;
}

/* HIP reads an event's stream to see whether it is capturing, even after that stream is freed. */
static int check_source(const Event *event, const char *call) {
    if (!HIP || !event->source || event->source->magic || event->source == &event->device->default_stream) return OK;
    return misuse(CAPTURED_EVENT, call, "the event's stream was destroyed");
}

API int cuEventQuery(Event *event) {
    CHECK_EVENT(event);
    event->device->count.event_queries++;
    LOCKED;
    TRY(check_source(event, __func__));
    TRY(check_event_query(event, __func__));
    await_event_lock(event);
    adopt_record(event);
    /* A collective lasts until the default stream or the host waits for it, or a program has long polled for its end. */
    Device *device = event->device;
    if (event->collectives & device->collectives & ~device->default_stream.collectives) {
        if (++event->polls < 1000) return NOT_READY;
        device->collectives &= ~event->collectives;
    }
    return reached(event->position) ? OK : NOT_READY;
}

API int cuEventSynchronize(Event *event) {
    CHECK_EVENT(event);
    event->device->count.event_syncs++;
    LOCKED;
    TRY(check_source(event, __func__));
    TRY(check_event_query(event, __func__));
    adopt_record(event);
    event->device->collectives &= ~event->collectives;
    note_wait(EVENT_WAIT);
    if (!HIP) return wait_for(event->position, event->device);
    event->waiters++;
    int status = wait_for(event->position, event->device);
    event->waiters--;
    pthread_cond_broadcast(&changed);
    return status;
}

static uint64_t end_time(const Event *event) {
    return later(event->timestamp, timeline()->reached_at(event->position));
}

API int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    CHECK_EVENT(start);
    CHECK_EVENT(end);
    LOCKED;
    if (switches.real_graphs && start->capture) return check_event_query(start, __func__);
    if (switches.real_graphs && end->capture) return check_event_query(end, __func__);
    if (!start->timestamp || !end->timestamp || (start->flags | end->flags) & EVENT_DISABLE_TIMING)
        return INVALID_HANDLE;
    if (!reached(start->position) || !reached(end->position)) return NOT_READY;
    *milliseconds = (int64_t)(end_time(end) - end_time(start)) / 1e6;
    return OK;
}
ALIAS(cuEventElapsedTime_v2, cuEventElapsedTime);

/* ---- Host functions ---- */

/* Adds work to the stream's capture, or else queues it. */
int submit_work(Stream *stream, Work work, const char *call) {
    TRY(resolve(&stream, current, call));
    LOCKED;
    await_frees(stream->device);
    TRY(check_use(stream, call));
    if (stream->failed_status) return misuse(CAPTURE_INVALIDATED, call, "the stream is still in a failed capture");
    if (stream->capture) return capture_work(stream, work), OK;
    Position position = run_after(next_start(stream), stream->device, work);
    if (!position) return OUT_OF_MEMORY;
    advance(stream, position);
    return OK;
}

API int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    return submit_work(stream, (Work){function, argument, NULL}, __func__);
}
