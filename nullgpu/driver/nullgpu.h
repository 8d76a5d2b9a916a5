/* The null GPU: state and declarations shared by its source files.
 *
 * The few CUDA types and constants needed are declared here with the CUDA 13
 * layout, so the library builds without any CUDA header. With NULLGPU_HIP defined
 * it keeps HIP's rules where they differ, and nullgpu/hip/hip.c gives it HIP's names.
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

#ifdef NULLGPU_HIP
enum { HIP = true };
#else
enum { HIP = false };
#endif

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
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_MERGE = 902,
    CAPTURE_UNMATCHED = 903,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    CAPTURE_WRONG_THREAD = 908,
    UNKNOWN = 999,
};

enum { MAX_DEVICES = 16, CUDA_VERSION = 13020 };
enum { MEMORY_HOST = 1, MEMORY_DEVICE = 2 };
enum { STREAM_NON_BLOCKING = 1 };
/* HIP's priorities are -1 to 1, and it has this many hardware queues for each. */
enum { HIP_PRIORITIES = 3, HIP_QUEUES = 4 };
#define GRANULE ((size_t)2 << 20)
/* The unit of physical handles and mappings. */
#define PAGE (HIP ? (size_t)4096 : GRANULE)

#define COUNTERS(X) \
    X(allocs) X(frees) X(creates) X(releases) X(maps) X(unmaps) X(set_accesses) \
    X(reserves) X(address_frees) X(host_allocs) X(host_frees) X(device_syncs) \
    X(implicit_syncs) X(stream_syncs) X(event_records) X(event_queries) X(event_syncs) \
    X(context_retains) X(out_of_memory) X(misuses) X(bytes_in_use) X(peak_bytes_in_use) \
    X(graph_launches) X(live_graphs) X(invalidated_captures) X(capture_allocations) X(live_imports)

typedef struct {
#define X(name) _Atomic uint64_t name;
    COUNTERS(X)
#undef X
} Counters;

typedef struct Device Device;
typedef struct Stream Stream;
typedef struct Event Event;
typedef struct Graph Graph;
typedef struct Green Green;
typedef uint64_t DevicePtr;
typedef struct { uint64_t words[8]; } IpcHandle;
typedef struct { int type, id; } Location;
typedef struct { int type, handle_types; Location location; void *win32; uint64_t flags; } AllocationProp;
typedef struct { Location location; int flags; } AccessDesc;

/* A hardware queue, whose streams' work runs in one order. */
typedef struct { uint64_t busy_until; int streams; } Queue;

/* A function for a stream to run. */
typedef struct {
    void (*function)(void *);
    void *argument;
    atomic_int *pending; /* if not NULL, it is raised each time the function is queued */
} Work;

struct Stream {
    uint32_t magic;
    unsigned flags;
    int priority;
    Device *device;
    uint64_t id;
    uint64_t busy_until;      /* a position: see timeline.h */
    _Atomic uint64_t capture; /* id of the capture it takes part in, or 0 */
    size_t capture_node;      /* what its next captured work follows */
    atomic_int failed_status; /* on HIP, the capture status that a failed end left it with, or 0 */
    Queue *queue;             /* NULL unless queues are shared */
    Green *green;             /* NULL unless it belongs to a green context */
    uint64_t collectives;     /* a bit for each recent collective that its later work follows */
    Stream *next;
};

/* A part of a device, which doubles as its own context. It has a default stream of its own. */
struct Green {
    Device *device;
    Stream *default_stream;
    Green *next;
};

/* A device doubles as its own primary context. */
struct Device {
    _Alignas(64) int ordinal;
    atomic_int retained;
    atomic_bool runtime_retained;
    atomic_int fault;         /* the sticky error, once it has failed */
    atomic_uint peers;        /* a bit for each device whose memory it was allowed to use */
    Stream default_stream;    /* heads the list of the device's streams */
    uint64_t busy_until;      /* the latest of any stream, destroyed ones too */
    uint64_t collectives;     /* a bit for each that the host has not waited for */
    int blocking_frees;       /* how many frees hold up its launches */
    Queue queues[HIP_PRIORITIES][HIP_QUEUES];
    _Alignas(64) Counters count;
};

/* What differs from the defaults. All are fixed once the driver is initialized. */
typedef struct {
    bool quiet;              /* misuse is not printed */
    bool real_memory;        /* device memory holds bytes */
    bool ordered_work;       /* asynchronous copies run in stream order; streams are independent */
    bool per_thread_streams; /* handle 2 is a stream of its own in each thread */
    bool checked_access;     /* a device uses only the memory that it owns or was granted */
    bool real_graphs;        /* a broken rule invalidates a capture, and graphs replay their work */
    bool sharing;            /* allocations and physical handles can be exported */
    bool shared_queues;      /* HIP only: streams share a few hardware queues */
    bool rising_addresses;   /* each new range lies above all earlier ones */
    bool linux_addresses;    /* plain allocations lie where NVIDIA's driver for Linux puts them */
    bool distinct_handles;   /* each cuBLAS handle is another, so PyTorch gives each thread a workspace */
    bool damaging_unmap;     /* a fault: an unmap zeroes the mappings on either side */
    bool blank_remap;        /* a fault: each mapping of a handle after its first reads as zeros */
    bool unmap_waits;        /* an unmap waits for the device. Otherwise it returns at once */
    bool free_blocks_launches; /* nothing can be queued on a device while a free waits for it */
    bool harmless_releases;  /* a free or an unmap from a relaxed thread leaves captures alone */
    bool fragile_queries;    /* asking for a capturing stream's flags, id or device invalidates the capture */
    bool odd_pages;          /* fabric handles and RDMA are offered. The first is refused, the second cannot be granted */
    bool broken_access;      /* a fault: no mapping can be granted */
    bool blind_fences;       /* a fault: an event over a device, and a wait for one, cover no work */
} Switches;

/* device.c */
extern Switches switches;
extern Device devices[MAX_DEVICES];
extern int device_count;
extern size_t device_capacity;
extern _Thread_local Device *current;
extern _Thread_local Green *current_green; /* NULL unless that is the current context, on `current` */
extern long most_mappings;
int misuse(int status, const char *call, const char *why);
static inline bool valid_device(int ordinal) { return ordinal >= 0 && ordinal < device_count; }
#define CHECK_FAULT(device) do { if (device) TRY((device)->fault); } while (0)
#define NEED_CONTEXT() \
    do { TRY(current ? current->fault : misuse(INVALID_CONTEXT, __func__, "no current context")); } while (0)

/* card.c */
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
extern int attributes[256];
extern const char *card_name;
void configure_card(void);

/* addresses.c, with the lock of the ranges held */
uintptr_t choose_address(size_t size);
void forget_address(uintptr_t start, size_t size);

/* waits.c */
typedef enum { STREAM_WAIT = 1, EVENT_WAIT = 2, DEVICE_WAIT = 4, RELEASE = 8, PAGEABLE_UPLOAD = 16,
               PAGEABLE_DOWNLOAD = 32, BEHIND_COLLECTIVE = 64 } Wait;
void note_wait(Wait kind);
void note_device_wait(Wait kind, Device *device);

/* stream.c */
int note_collective(Stream *stream);
void wait_until_idle(Device *device, bool blocks_launches);
void wait_for_blocking_streams(Device *device);
int device_of(Stream *stream, Device **out);
Green *as_green(const void *context);
int submit_work(Stream *stream, Work work, const char *call);

/* capture.c */
int refuse_during_capture(const char *call);
int refuse_allocation(const char *call);
int refuse_release(Device *device, const char *call);

/* copy.c */
bool has_queued_transfer(uintptr_t start, size_t size);

/* memory.c */
int classify_pointer(uintptr_t address, int *ordinal);
int check_range(uintptr_t start, size_t size, const Device *user, int *type);

/* sharing.c */
int open_memfd_of(int process, int descriptor, const char *name);

/* runtime.c */
int note(int status);
API int cudaSetDevice(int ordinal);
API int cudaPeekAtLastError(void);
API int cudaGetLastError(void);

/* The driver entry points on which the runtime API and HIP are built. */
API int cuInit(unsigned flags);
API int cuGetErrorName(int status, const char **name);
API int cuGetErrorString(int status, const char **text);
API int cuGetProcAddress_v2(const char *name, void **entry, int version, uint64_t flags, int *found);
API int cuDeviceGetAttribute(int *value, int attribute, int ordinal);
API int cuDeviceGetName(char *name, int length, int ordinal);
API int cuDeviceGetUuid(char uuid[16], int ordinal);
API int cuDeviceGetPCIBusId(char *id, int length, int ordinal);
API int cuDeviceCanAccessPeer(int *can, int ordinal, int peer);
API int cuDeviceGet(int *device, int ordinal);
API int cuDeviceTotalMem_v2(size_t *bytes, int ordinal);
API int cuCtxEnablePeerAccess(Device *peer);
API int cuCtxSynchronize(void);
API int cuCtxGetStreamPriorityRange(int *least, int *greatest);
API int cuMemAlloc_v2(DevicePtr *out, size_t size);
API int cuMemFree_v2(DevicePtr address);
API int cuMemGetAddressRange_v2(DevicePtr *start, size_t *size, DevicePtr address);
API int cuMemGetInfo_v2(size_t *available, size_t *total);
API int cuMemHostAlloc(void **out, size_t size, unsigned flags);
API int cuMemFreeHost(void *address);
API int cuMemHostRegister_v2(void *address, size_t size, unsigned flags);
API int cuMemHostUnregister(void *address);
API int cuMemAllocAsync(DevicePtr *out, size_t size, Stream *stream);
API int cuMemGetAllocationGranularity(size_t *granularity, const AllocationProp *prop, int option);
API int cuMemAddressReserve(DevicePtr *out, size_t size, size_t alignment, DevicePtr hint, uint64_t flags);
API int cuMemAddressFree(DevicePtr start, size_t size);
API int cuMemCreate(uint64_t *handle, size_t size, const AllocationProp *prop, uint64_t flags);
API int cuMemRelease(uint64_t handle);
API int cuMemMap(DevicePtr start, size_t size, size_t offset, uint64_t handle, uint64_t flags);
API int cuMemSetAccess(DevicePtr start, size_t size, const AccessDesc *access, size_t count);
API int cuMemUnmap(DevicePtr start, size_t size);
API int cuMemExportToShareableHandle(int *descriptor, uint64_t handle, int type, uint64_t flags);
API int cuMemImportFromShareableHandle(uint64_t *handle, void *descriptor, int type);
API int cuIpcGetMemHandle(IpcHandle *handle, DevicePtr address);
API int cuIpcOpenMemHandle_v2(DevicePtr *out, IpcHandle handle, unsigned flags);
API int cuIpcCloseMemHandle(DevicePtr address);
API int cuIpcGetEventHandle(IpcHandle *handle, Event *event);
API int cuIpcOpenEventHandle(Event **out, IpcHandle handle);
API int cuMemcpyDtoDAsync_v2(DevicePtr to, DevicePtr from, size_t size, Stream *stream);
API int cuMemcpyPeerAsync(DevicePtr to, Device *to_context, DevicePtr from, Device *from_context, size_t size,
                          Stream *stream);
API int cuMemcpy(DevicePtr to, DevicePtr from, size_t size);
API int cuMemcpyAsync(DevicePtr to, DevicePtr from, size_t size, Stream *stream);
API int cuMemsetD8Async(DevicePtr to, unsigned char value, size_t size, Stream *stream);
API int cuMemsetD8_v2(DevicePtr to, unsigned char value, size_t size);
API int cuStreamCreateWithPriority(Stream **out, unsigned flags, int priority);
API int cuStreamDestroy_v2(Stream *stream);
API int cuStreamGetPriority(Stream *stream, int *priority);
API int cuStreamGetFlags(Stream *stream, unsigned *flags);
API int cuStreamGetCtx(Stream *stream, Device **out);
API int cuStreamGetDevice(Stream *stream, int *out);
API int cuStreamQuery(Stream *stream);
API int cuStreamSynchronize(Stream *stream);
API int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags);
API int cuStreamBeginCapture_v2(Stream *stream, int mode);
API int cuStreamEndCapture(Stream *stream, void **graph);
API int cuStreamIsCapturing(Stream *stream, int *status);
API int cuStreamGetCaptureInfo_v3(Stream *stream, int *status, uint64_t *id, void **graph,
                                  void **dependencies, void **edges, size_t *count);
API int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags);
API int cuGraphLaunch(Graph *executable, Stream *stream);
API int cuGraphDestroy(Graph *graph);
API int cuGraphExecDestroy(Graph *executable);
API int cuThreadExchangeStreamCaptureMode(int *mode);
API int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument);
API int cuEventCreate(Event **out, unsigned flags);
API int cuEventDestroy_v2(Event *event);
API int cuEventRecord(Event *event, Stream *stream);
API int cuEventQuery(Event *event);
API int cuEventSynchronize(Event *event);
API int cuEventElapsedTime(float *milliseconds, Event *start, Event *end);
