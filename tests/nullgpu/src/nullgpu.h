/* The null GPU: state and declarations shared by its source files.
 *
 * The few CUDA types and constants needed are declared here with the CUDA 13
 * layout, so the library builds without any CUDA header.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define API __attribute__((visibility("default")))
/* A second exported name for an entry point. */
#define ALIAS(name, target) API extern __typeof__(target) name __attribute__((alias(#target)))
/* An entry point that ignores its arguments and returns a fixed status. */
#define RETURNS(name, status) API int name(void) { return status; }
#define NO_OP(name) RETURNS(name, OK)
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)

/* Holds the source file's own `lock` to the end of the enclosing block. */
static inline void unlock(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }
#define LOCKED pthread_mutex_t *held __attribute__((cleanup(unlock))) = &lock; pthread_mutex_lock(held)

/* These codes have the same values in the driver and the runtime API. */
enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURED_EVENT = 907,
};

enum { MAX_DEVICES = 16, CUDA_VERSION = 13020 };
enum { MEMORY_HOST = 1, MEMORY_DEVICE = 2 };
#define GRANULE ((size_t)2 << 20)

#define COUNTERS(X) \
    X(allocs) X(frees) X(creates) X(releases) X(maps) X(unmaps) X(set_accesses) \
    X(reserves) X(address_frees) X(host_allocs) X(host_frees) X(device_syncs) \
    X(implicit_syncs) X(stream_syncs) X(event_records) X(event_queries) X(event_syncs) \
    X(context_retains) X(out_of_memory) X(misuses) X(bytes_in_use) X(peak_bytes_in_use)

typedef struct {
#define X(name) _Atomic uint64_t name;
    COUNTERS(X)
#undef X
} Counters;

typedef struct Device Device;
typedef struct Stream Stream;
typedef struct Event Event;
typedef uint64_t DevicePtr;

struct Stream {
    uint32_t magic;
    unsigned flags;
    int priority;
    Device *device;
    uint64_t id;
    uint64_t busy_until;      /* a position: see timeline.h */
    _Atomic uint64_t capture; /* id of the capture it takes part in, or 0 */
    Stream *next;
};

/* A device doubles as its own primary context, the only context it has. */
struct Device {
    _Alignas(64) int ordinal;
    atomic_int retained;
    atomic_bool runtime_retained;
    atomic_int fault;         /* the sticky error, once it has failed */
    atomic_uint peers;        /* a bit for each device whose memory it was allowed to use */
    Stream default_stream;    /* heads the list of the device's streams */
    uint64_t busy_until;      /* the latest of any stream, destroyed ones too */
    _Alignas(64) Counters count;
};

/* What differs from the defaults. All are fixed once the driver is initialized. */
typedef struct {
    bool quiet;              /* misuse is not printed */
    bool real_memory;        /* device memory holds bytes */
    bool ordered_work;       /* asynchronous copies run in stream order; streams are independent */
    bool per_thread_streams; /* handle 2 is a stream of its own in each thread */
} Switches;

/* device.c */
extern Switches switches;
extern Device devices[MAX_DEVICES];
extern int device_count;
extern size_t device_capacity;
extern _Thread_local Device *current;
int misuse(int status, const char *call, const char *why);
static inline bool valid_device(int ordinal) { return ordinal >= 0 && ordinal < device_count; }
#define CHECK_FAULT(device) do { if (device) TRY((device)->fault); } while (0)
#define NEED_CONTEXT() \
    do { TRY(current ? current->fault : misuse(INVALID_CONTEXT, __func__, "no current context")); } while (0)

/* stream.c */
void wait_until_idle(Device *device);
int refuse_during_capture(const char *call);

/* memory.c */
int classify_pointer(uintptr_t address, int *ordinal);
int check_range(uintptr_t start, size_t size, int *type);

/* The driver entry points on which the runtime API is built. */
API int cuInit(unsigned flags);
API int cuGetErrorName(int status, const char **name);
API int cuGetErrorString(int status, const char **text);
API int cuGetProcAddress_v2(const char *name, void **entry, int version, uint64_t flags, int *found);
API int cuDeviceGetAttribute(int *value, int attribute, int ordinal);
API int cuDeviceGetName(char *name, int length, int ordinal);
API int cuDeviceGetUuid(char uuid[16], int ordinal);
API int cuDeviceGetPCIBusId(char *id, int length, int ordinal);
API int cuDeviceCanAccessPeer(int *can, int ordinal, int peer);
API int cuCtxSynchronize(void);
API int cuCtxGetStreamPriorityRange(int *least, int *greatest);
API int cuMemAlloc_v2(DevicePtr *out, size_t size);
API int cuMemFree_v2(DevicePtr address);
API int cuMemGetInfo_v2(size_t *available, size_t *total);
API int cuMemHostAlloc(void **out, size_t size, unsigned flags);
API int cuMemFreeHost(void *address);
API int cuMemHostRegister_v2(void *address, size_t size, unsigned flags);
API int cuMemHostUnregister(void *address);
API int cuMemcpy(DevicePtr to, DevicePtr from, size_t size);
API int cuMemcpyAsync(DevicePtr to, DevicePtr from, size_t size, Stream *stream);
API int cuMemsetD8Async(DevicePtr to, unsigned char value, size_t size, Stream *stream);
API int cuMemsetD8_v2(DevicePtr to, unsigned char value, size_t size);
API int cuStreamCreateWithPriority(Stream **out, unsigned flags, int priority);
API int cuStreamDestroy_v2(Stream *stream);
API int cuStreamGetPriority(Stream *stream, int *priority);
API int cuStreamGetFlags(Stream *stream, unsigned *flags);
API int cuStreamQuery(Stream *stream);
API int cuStreamSynchronize(Stream *stream);
API int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags);
API int cuStreamBeginCapture_v2(Stream *stream, int mode);
API int cuStreamEndCapture(Stream *stream, void **graph);
API int cuStreamIsCapturing(Stream *stream, int *status);
API int cuStreamGetCaptureInfo_v3(Stream *stream, int *status, uint64_t *id, void **graph,
                                  void **dependencies, void **edges, size_t *count);
API int cuThreadExchangeStreamCaptureMode(int *mode);
API int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument);
API int cuEventCreate(Event **out, unsigned flags);
API int cuEventDestroy_v2(Event *event);
API int cuEventRecord(Event *event, Stream *stream);
API int cuEventQuery(Event *event);
API int cuEventSynchronize(Event *event);
API int cuEventElapsedTime(float *milliseconds, Event *start, Event *end);
