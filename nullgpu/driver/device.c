/* Settings, devices, contexts, error names, entry-point lookup and the counters. */
#include "nullgpu.h"
#include <dlfcn.h>

Switches switches;
Device devices[MAX_DEVICES];
int device_count;
size_t device_capacity;
_Thread_local Device *current;
_Thread_local Green *current_green;
long most_mappings;

static atomic_bool initialized;
static int init_status;
static _Thread_local Device *pushed[32];
static _Thread_local size_t pushed_count;

/* ---- Settings ---- */

enum { DEVICES, MEMORY_MIB, MOST_MAPPINGS, INIT_STATUS };
static const struct { const char *name; long fallback, largest; bool *flag; } settings[] = {
    [DEVICES] = {"NULLGPU_DEVICES", 2, MAX_DEVICES, NULL},
    [MEMORY_MIB] = {"NULLGPU_MEMORY_MIB", 81920, 1 << 22, NULL},
    [MOST_MAPPINGS] = {"NULLGPU_MOST_MAPPINGS", 1 << 19, 1 << 30, NULL},
    [INIT_STATUS] = {"NULLGPU_INIT_STATUS", OK, UNKNOWN, NULL},
    {"NULLGPU_QUIET", 0, 1, &switches.quiet},
    {"NULLGPU_REAL_MEMORY", 0, 1, &switches.real_memory},
    {"NULLGPU_ORDERED_WORK", 0, 1, &switches.ordered_work},
    {"NULLGPU_PER_THREAD_STREAMS", 0, 1, &switches.per_thread_streams},
    {"NULLGPU_CHECKED_ACCESS", 0, 1, &switches.checked_access},
    {"NULLGPU_REAL_GRAPHS", 0, 1, &switches.real_graphs},
    {"NULLGPU_SHARING", 0, 1, &switches.sharing},
    {"NULLGPU_SHARED_QUEUES", 0, 1, &switches.shared_queues},
    {"NULLGPU_RISING_ADDRESSES", 0, 1, &switches.rising_addresses},
    {"NULLGPU_LINUX_ADDRESSES", 0, 1, &switches.linux_addresses},
    {"NULLGPU_DISTINCT_HANDLES", 0, 1, &switches.distinct_handles},
    {"NULLGPU_DAMAGING_UNMAP", 0, 1, &switches.damaging_unmap},
    {"NULLGPU_BLANK_REMAP", 0, 1, &switches.blank_remap},
    {"NULLGPU_UNMAP_WAITS", HIP, 1, &switches.unmap_waits},
    {"NULLGPU_FREE_BLOCKS_LAUNCHES", !HIP, 1, &switches.free_blocks_launches},
    {"NULLGPU_HARMLESS_RELEASES", !HIP, 1, &switches.harmless_releases},
    {"NULLGPU_FRAGILE_QUERIES", !HIP, 1, &switches.fragile_queries},
    {"NULLGPU_ODD_PAGES", 0, 1, &switches.odd_pages},
    {"NULLGPU_BROKEN_ACCESS", 0, 1, &switches.broken_access},
    {"NULLGPU_BLIND_FENCES", 0, 1, &switches.blind_fences},
};
enum { SETTINGS = sizeof settings / sizeof *settings };

/* Overrides the environment variable `name` for this copy of the library, before cuInit. */
API int nullgpu_set(const char *name, long value) {
    if (initialized) return ILLEGAL_STATE;
    int which = 0;
    while (which < SETTINGS && strcmp(name, settings[which].name)) which++;
    if (which == SETTINGS || value < 0 || value > settings[which].largest) return INVALID_VALUE;
    switch (which) {
    case DEVICES: device_count = value; break;
    case MEMORY_MIB: device_capacity = (size_t)value << 20; break;
    case MOST_MAPPINGS: most_mappings = value; break;
    case INIT_STATUS: init_status = value; break;
    default: *settings[which].flag = value;
    }
    return OK;
}

__attribute__((constructor)) static void configure(void) {
    for (int i = 0; i < SETTINGS; i++) {
        char *text = getenv(settings[i].name), *end = "";
        long value = text && *text ? strtol(text, &end, 10) : settings[i].fallback;
        if (*end || nullgpu_set(settings[i].name, value)) {
            fprintf(stderr, "nullgpu: %s must be a number from 0 to %ld\n", settings[i].name, settings[i].largest);
            exit(2);
        }
    }
    for (int i = 0; i < MAX_DEVICES; i++) {
        devices[i].ordinal = i;
        devices[i].default_stream.device = &devices[i];
        devices[i].default_stream.id = i + 1;
    }
    configure_card();
}

/* Counts and reports a call that breaks the API's rules; returns `status`. */
int misuse(int status, const char *call, const char *why) {
    (current ? current : devices)->count.misuses++;
    if (!switches.quiet) fprintf(stderr, "nullgpu: %s: %s\n", call, why);
    return status;
}

/* Fails a device for good, as a faulting kernel does: later calls on it return `status`,
 * and its queued work is skipped. */
API int nullgpu_fail(int ordinal, int status) {
    if (!valid_device(ordinal)) return INVALID_DEVICE;
    if (status <= 0) return INVALID_VALUE;
    devices[ordinal].fault = status;
    return OK;
}

/* ---- Counters ---- */

/* One device's counter, or with ordinal -1 the sum over all devices.
 * UINT64_MAX for an unknown name or device. */
API uint64_t nullgpu_counter(int ordinal, const char *name) {
    if (ordinal != -1 && !valid_device(ordinal)) return UINT64_MAX;
#define X(field) \
    if (!strcmp(name, #field)) { \
        uint64_t sum = 0; \
        for (int i = 0; i < device_count; i++) \
            if (ordinal == -1 || ordinal == i) sum += devices[i].count.field; \
        return sum; \
    }
    COUNTERS(X)
#undef X
    return UINT64_MAX;
}

/* The counters' names, separated by spaces. */
API const char *nullgpu_counter_names(void) {
#define X(field) #field " "
    return COUNTERS(X);
#undef X
}

/* Zeroes the call counts and lowers each peak to the bytes now in use. */
API void nullgpu_reset_counters(void) {
    for (int i = 0; i < device_count; i++) {
        Counters *count = &devices[i].count;
#define X(field) if (&count->field != &count->bytes_in_use && strncmp(#field, "live_", 5)) count->field = 0;
        COUNTERS(X)
#undef X
        count->peak_bytes_in_use = count->bytes_in_use;
    }
}

/* ---- Devices ---- */

static int check_device(int ordinal) {
    if (!initialized) return NOT_INITIALIZED;
    return valid_device(ordinal) ? OK : INVALID_DEVICE;
}

API int cuInit(unsigned flags) {
    if (!device_count) return NO_DEVICE;
    TRY(init_status);
    if (!initialized) initialized = true;
    return flags ? INVALID_VALUE : OK;
}

API int cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return OK; }

API int cuDeviceGetCount(int *count) {
    TRY(check_device(0));
    *count = device_count;
    return OK;
}

API int cuDeviceGet(int *device, int ordinal) {
    TRY(check_device(ordinal));
    *device = ordinal;
    return OK;
}

API int cuDeviceGetName(char *name, int length, int ordinal) {
    TRY(check_device(ordinal));
    snprintf(name, length, "%s", card_name);
    return OK;
}

API int cuDeviceGetUuid(char uuid[16], int ordinal) {
    TRY(check_device(ordinal));
    memset(uuid, 0, 16);
    uuid[15] = ordinal + 1;
    return OK;
}
ALIAS(cuDeviceGetUuid_v2, cuDeviceGetUuid);

API int cuDeviceGetPCIBusId(char *id, int length, int ordinal) {
    TRY(check_device(ordinal));
    snprintf(id, length, "0000:%02X:00.0", ordinal + 1);
    return OK;
}

API int cuDeviceTotalMem_v2(size_t *bytes, int ordinal) {
    TRY(check_device(ordinal));
    *bytes = device_capacity;
    return OK;
}

API int cuDeviceCanAccessPeer(int *can, int ordinal, int peer) {
    TRY(check_device(ordinal));
    TRY(check_device(peer));
    *can = ordinal != peer;
    return OK;
}

API int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    enum { PCI_BUS_ID = 33, CAN_RDMA = 110, HAS_FABRIC = 128 };
    TRY(check_device(ordinal));
    if (attribute < 1 || attribute > 255) return INVALID_VALUE;
    *value = attribute == PCI_BUS_ID ? ordinal + 1 : attributes[attribute];
    if (attribute == CAN_RDMA || attribute == HAS_FABRIC) *value = switches.odd_pages;
    return OK;
}

/* ---- Contexts ---- */

API int cuDevicePrimaryCtxRetain(Device **context, int ordinal) {
    TRY(check_device(ordinal));
    devices[ordinal].retained++;
    devices[ordinal].count.context_retains++;
    *context = &devices[ordinal];
    return OK;
}

/* Unlike a real driver, the last release does not free the context's memory. */
API int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    TRY(check_device(ordinal));
    if (devices[ordinal].retained-- > 0) return OK;
    devices[ordinal].retained++;
    return misuse(INVALID_CONTEXT, __func__, "context is not retained");
}

API int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    TRY(check_device(ordinal));
    *flags = 0;
    *active = devices[ordinal].retained > 0 || devices[ordinal].runtime_retained;
    return OK;
}

API int cuCtxSetCurrent(Device *context) {
    Green *green = as_green(context);
    if (green) context = green->device;
    uintptr_t offset = (uintptr_t)context - (uintptr_t)devices;
    if (context && (offset % sizeof(Device) || offset / sizeof(Device) >= (size_t)device_count))
        return misuse(INVALID_CONTEXT, __func__, "not a context");
    current = context, current_green = green;
    return OK;
}

API int cuCtxGetCurrent(Device **context) { *context = current_green ? (Device *)current_green : current; return OK; }

API int cuCtxPushCurrent_v2(Device *context) {
    if (!context || pushed_count == sizeof pushed / sizeof *pushed) return INVALID_VALUE;
    Device *previous;
    cuCtxGetCurrent(&previous);
    TRY(cuCtxSetCurrent(context));
    pushed[pushed_count++] = previous;
    return OK;
}

API int cuCtxPopCurrent_v2(Device **context) {
    if (!current) return misuse(INVALID_CONTEXT, __func__, "no current context");
    if (context) cuCtxGetCurrent(context);
    return cuCtxSetCurrent(pushed_count ? pushed[--pushed_count] : NULL);
}

API int cuCtxGetDevice(int *ordinal) {
    if (!current) return INVALID_CONTEXT;
    *ordinal = current->ordinal;
    return OK;
}

API int cuCtxGetDevice_v2(int *ordinal, Device *context) {
    if (!context) return cuCtxGetDevice(ordinal);
    *ordinal = context->ordinal;
    return OK;
}

API int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = HIP ? 1 : 0;
    if (greatest) *greatest = HIP ? -1 : -5;
    return OK;
}

API int cuCtxGetLimit(size_t *value) { *value = 1 << 20; return OK; }

NO_OP(cuDevicePrimaryCtxSetFlags_v2)
NO_OP(cuCtxSetFlags)
NO_OP(cuCtxSetLimit)

/* Peer access is remembered only where a switch gives it a meaning. */
API int cuCtxEnablePeerAccess(Device *peer) {
    if (!switches.real_memory && !switches.checked_access) return OK;
    NEED_CONTEXT();
    unsigned bit = 1u << peer->ordinal;
    return atomic_fetch_or(&current->peers, bit) & bit ? PEER_ACCESS_ALREADY_ENABLED : OK;
}

API int cuCtxDisablePeerAccess(Device *peer) {
    if (current && peer) current->peers &= ~(1u << peer->ordinal);
    return OK;
}

/* ---- Errors ---- */

static const struct { int status; const char *name, *text; } errors[] = {
    {OK, "CUDA_SUCCESS", "no error"},
    {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {ILLEGAL_STATE, "CUDA_ERROR_ILLEGAL_STATE", "not permitted in the present state"},
    {NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {NOT_READY, "CUDA_ERROR_NOT_READY", "device not ready"},
    {ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"},
    {PEER_ACCESS_ALREADY_ENABLED, "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", "peer access is already enabled"},
    {ALREADY_REGISTERED, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", "already registered"},
    {NOT_REGISTERED, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", "not registered"},
    {NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported by the null GPU"},
    {CAPTURE_UNSUPPORTED, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "not permitted while capturing"},
    {CAPTURE_INVALIDATED, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", "an earlier call broke the capture"},
    {CAPTURE_MERGE, "CUDA_ERROR_STREAM_CAPTURE_MERGE", "two captures cannot be merged"},
    {CAPTURE_UNMATCHED, "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", "the capture began on another stream"},
    {CAPTURE_UNJOINED, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED", "a fork was never joined"},
    {CAPTURE_ISOLATION, "CUDA_ERROR_STREAM_CAPTURE_ISOLATION", "depends on uncaptured work"},
    {CAPTURE_IMPLICIT, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", "the default stream is out of use"},
    {CAPTURE_WRONG_THREAD, "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", "another thread began the capture"},
    {CAPTURED_EVENT, "CUDA_ERROR_CAPTURED_EVENT", "event was recorded in a capturing stream"},
};

static int describe(int status, bool as_name, const char **out) {
    *out = NULL;
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (errors[i].status == status) *out = as_name ? errors[i].name : errors[i].text;
    return *out ? OK : INVALID_VALUE;
}

API int cuGetErrorName(int status, const char **name) { return describe(status, true, name); }
API int cuGetErrorString(int status, const char **text) { return describe(status, false, text); }

/* ---- Entry-point lookup ---- */

/* Resolves a base name to the newest variant this library exports. */
API int cuGetProcAddress_v2(const char *name, void **entry, int version, uint64_t flags, int *found) {
    (void)flags;
    /* These gained a parameter, and a suffix, only in the version given. */
    bool unsuffixed =
        (version < 13000 && (!strcmp(name, "cuCtxSynchronize") || !strcmp(name, "cuCtxGetDevice"))) ||
        (version < 12000 && !strcmp(name, "cuGetProcAddress"));
    const char *suffixes[] = {"_v3", "_v2", ""};
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *entry = NULL;
    for (int i = unsuffixed ? 2 : 0; i < 3 && !*entry; i++) {
        char symbol[128];
        snprintf(symbol, sizeof symbol, "%s%s", name, suffixes[i]);
        *entry = dlsym(self, symbol);
    }
    dlclose(self);
    if (found) *found = !*entry; /* 0: found, 1: no such symbol */
    return OK;
}

API int cuGetProcAddress(const char *name, void **entry, int version, uint64_t flags) {
    cuGetProcAddress_v2(name, entry, version, flags, NULL);
    return *entry ? OK : NOT_FOUND;
}

/* NVIDIA's own libraries ask for private tables. NVRTC copes without them; cuDNN does not. */
API int cuGetExportTable(const void **table) { *table = NULL; return NOT_SUPPORTED; }
