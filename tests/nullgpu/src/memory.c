/* Device memory, pinned host memory and virtual memory management.
 *
 * Device memory is inaccessible address space: it costs no RAM, and a host
 * access to it faults. With `real_memory` it holds bytes, and physical handles
 * are ranges of one sparse file, so that two mappings of one share them.
 * Pinned host memory is ordinary memory.
 */
#include "nullgpu.h"
#include <fcntl.h>
#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

typedef enum { ALLOCATION, RESERVATION, MAPPING, PHYSICAL, PINNED, REGISTERED } Kind;

typedef struct Range {
    uintptr_t start;        /* for PHYSICAL, the handle */
    size_t size;
    Kind kind;
    Device *device;
    size_t bytes;           /* ALLOCATION, PHYSICAL: what it takes from the device */
    int handles, mappings;  /* PHYSICAL: it lives while either is non-zero */
    off_t offset;           /* PHYSICAL: its place in the file of real memory */
    struct Range *physical; /* MAPPING: what backs it */
    bool accessible;        /* MAPPING: cuMemSetAccess has been called */
} Range;

typedef struct { int type, id; } Location;
typedef struct { int type, handle_types; Location location; void *win32; uint64_t flags; } AllocationProp;
typedef struct { Location location; int flags; } AccessDesc;
enum { ALLOCATION_PINNED = 1, LOCATION_DEVICE = 1, HANDLE_FABRIC = 8 };

/* Guards the three trees of disjoint ranges. It is never held while waiting. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *spaces, *mappings, *physicals;
static uintptr_t next_handle = 1;
static int file = -1;
static off_t file_size;

/* Overlapping ranges compare equal, so a search finds any overlap. */
static int compare(const void *left, const void *right) {
    const Range *a = left, *b = right;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static Range *find(void **tree, uintptr_t start, size_t size) {
    Range key = {.start = start, .size = size}, **found = tfind(&key, tree, compare);
    return found ? *found : NULL;
}

static Range *find_start(uintptr_t start, Kind kind) {
    Range *range = find(&spaces, start, 1);
    return range && range->start == start && range->kind == kind ? range : NULL;
}

static Range *insert(void **tree, Range value) {
    Range *range = malloc(sizeof *range);
    if (!range) abort();
    *range = value;
    if (!tsearch(range, tree, compare)) abort();
    return range;
}

static void erase(void **tree, Range *range) {
    tdelete(range, tree, compare);
    free(range);
}

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
static bool contains(const Range *range, uintptr_t start, size_t size) {
    return start >= range->start && size <= range->size && start - range->start <= range->size - size;
}

static int charge(Device *device, size_t bytes) {
    Counters *count = &device->count;
    if (bytes > device_capacity - count->bytes_in_use) {
        count->out_of_memory++;
        return OUT_OF_MEMORY;
    }
    count->bytes_in_use += bytes;
    if (count->bytes_in_use > count->peak_bytes_in_use) count->peak_bytes_in_use = count->bytes_in_use;
    return OK;
}

/* Takes aligned, inaccessible address space, at `hint` if that is free; 0 on failure. */
static uintptr_t take_space(size_t size, size_t alignment, uintptr_t hint) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (size > (size_t)1 << 47 || alignment > (size_t)1 << 47) return 0;
    size = round_up(size, 4096);
    if (hint && mmap((void *)hint, size, PROT_NONE, flags | MAP_FIXED_NOREPLACE, -1, 0) != MAP_FAILED)
        return hint;
    char *base = mmap(NULL, size + alignment, PROT_NONE, flags, -1, 0);
    if (base == MAP_FAILED) return 0;
    size_t lead = alignment - (uintptr_t)base % alignment;
    munmap(base, lead);
    if (lead < alignment) munmap(base + lead + size, alignment - lead);
    return (uintptr_t)base + lead;
}

/* Real memory that the system refuses would make a test meaningless. */
static void require(bool granted, const char *what) {
    if (granted) return;
    perror(what);
    abort();
}

static void make_accessible(uintptr_t start, size_t size, bool accessible) {
    if (switches.real_memory)
        require(!mprotect((void *)start, size, accessible ? PROT_READ | PROT_WRITE : PROT_NONE), "nullgpu: mprotect");
}

/* Takes room in the file of real memory. Offsets are never reused. */
static off_t take_file_range(size_t size) {
    if (!switches.real_memory) return 0;
    if (file < 0) file = memfd_create("nullgpu", MFD_CLOEXEC);
    require(file >= 0 && !ftruncate(file, file_size += size), "nullgpu: memfd");
    return file_size - size;
}

/* Puts a physical handle, or with NULL nothing, behind a range, which is left inaccessible. */
static void back_range(uintptr_t start, size_t size, const Range *physical) {
    if (!switches.real_memory) return;
    int flags = MAP_FIXED | MAP_NORESERVE | (physical ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS);
    void *mapped = mmap((void *)start, size, PROT_NONE, flags, physical ? file : -1, physical ? physical->offset : 0);
    require(mapped != MAP_FAILED, "nullgpu: mmap");
}

/* The conservative reading of calls that may synchronize: they always do. */
static void implicit_sync(Device *device) {
    device->count.implicit_syncs++;
    wait_until_idle(device);
}

/* ---- Plain allocations ---- */

/* Above 1 MiB an allocation takes whole granules; below, multiples of 512 bytes. */
API int cuMemAlloc_v2(DevicePtr *out, size_t size) {
    NEED_CONTEXT();
    if (!size) return INVALID_VALUE;
    TRY(refuse_during_capture(__func__));
    size_t bytes = size > device_capacity ? size : round_up(size, size > GRANULE / 2 ? GRANULE : 512);
    LOCKED;
    TRY(charge(current, bytes));
    if (!(*out = take_space(size, GRANULE, 0))) {
        current->count.bytes_in_use -= bytes;
        return OUT_OF_MEMORY;
    }
    make_accessible(*out, size, true);
    insert(&spaces, (Range){*out, size, ALLOCATION, current, .bytes = bytes});
    current->count.allocs++;
    return OK;
}

/* Waits for the owning device, then frees an ALLOCATION or PINNED range. */
static int free_range(uintptr_t start, Kind kind, const char *call) {
    if (!start) return OK;
    TRY(refuse_during_capture(call));
    Device *device = NULL;
    {
        LOCKED;
        Range *range = find_start(start, kind);
        if (range) device = range->device;
    }
    if (device) implicit_sync(device);
    LOCKED;
    Range *range = find_start(start, kind);
    if (!range || !device) return misuse(INVALID_VALUE, call, "not the start of a live allocation");
    munmap((void *)start, range->size);
    range->device->count.bytes_in_use -= range->bytes;
    if (kind == PINNED) range->device->count.host_frees++;
    else range->device->count.frees++;
    erase(&spaces, range);
    return OK;
}

API int cuMemFree_v2(DevicePtr address) {
    NEED_CONTEXT();
    return free_range(address, ALLOCATION, __func__);
}

API int cuMemGetInfo_v2(size_t *available, size_t *total) {
    NEED_CONTEXT();
    if (available) *available = device_capacity - current->count.bytes_in_use;
    if (total) *total = device_capacity;
    return OK;
}

/* ---- Pinned host memory ---- */

API int cuMemHostAlloc(void **out, size_t size, unsigned flags) {
    (void)flags;
    NEED_CONTEXT();
    TRY(refuse_during_capture(__func__));
    *out = NULL;
    if (!size) return OK;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    LOCKED;
    insert(&spaces, (Range){(uintptr_t)start, size, PINNED, .device = current});
    current->count.host_allocs++;
    *out = start;
    return OK;
}
API int cuMemAllocHost_v2(void **out, size_t size) { return cuMemHostAlloc(out, size, 0); }

API int cuMemFreeHost(void *address) {
    NEED_CONTEXT();
    return free_range((uintptr_t)address, PINNED, __func__);
}

API int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) {
    (void)flags;
    NEED_CONTEXT();
    if (!address || !size) return INVALID_VALUE;
    LOCKED;
    if (find(&spaces, (uintptr_t)address, size)) return ALREADY_REGISTERED;
    insert(&spaces, (Range){(uintptr_t)address, size, REGISTERED, .device = current});
    return OK;
}

API int cuMemHostUnregister(void *address) {
    LOCKED;
    Range *range = find_start((uintptr_t)address, REGISTERED);
    if (!range) return NOT_REGISTERED;
    erase(&spaces, range);
    return OK;
}

API int cuMemHostGetDevicePointer_v2(DevicePtr *out, void *address, unsigned flags) {
    (void)flags;
    int ordinal;
    *out = (uintptr_t)address;
    return classify_pointer(*out, &ordinal) == MEMORY_HOST ? OK : INVALID_VALUE;
}

/* ---- Virtual memory management ---- */

API int cuMemGetAllocationGranularity(size_t *granularity, const AllocationProp *prop, int option) {
    (void)option;
    *granularity = GRANULE;
    return prop ? OK : INVALID_VALUE;
}

API int cuMemAddressReserve(DevicePtr *out, size_t size, size_t alignment, DevicePtr hint, uint64_t flags) {
    CHECK_FAULT(current);
    if (!size || size % GRANULE || hint % GRANULE || alignment & (alignment - 1) || flags)
        return misuse(INVALID_VALUE, __func__, "bad size, alignment, address or flags");
    if (alignment < GRANULE) alignment = GRANULE;
    LOCKED;
    if (!(*out = take_space(size, alignment, hint % alignment ? 0 : hint))) return OUT_OF_MEMORY;
    Device *device = current ? current : devices; /* only for the counters */
    insert(&spaces, (Range){*out, size, RESERVATION, .device = device});
    device->count.reserves++;
    return OK;
}

API int cuMemAddressFree(DevicePtr start, size_t size) {
    CHECK_FAULT(current);
    LOCKED;
    Range *range = find_start(start, RESERVATION);
    if (!range || range->size != size) return misuse(INVALID_VALUE, __func__, "not one whole reservation");
    if (find(&mappings, start, size)) return misuse(INVALID_VALUE, __func__, "still has mappings");
    munmap((void *)start, size);
    range->device->count.address_frees++;
    erase(&spaces, range);
    return OK;
}

API int cuMemCreate(uint64_t *handle, size_t size, const AllocationProp *prop, uint64_t flags) {
    CHECK_FAULT(current);
    if (!size || size % GRANULE || flags || !prop || prop->type != ALLOCATION_PINNED)
        return misuse(INVALID_VALUE, __func__, "bad size, type or flags");
    if (prop->location.type != LOCATION_DEVICE || prop->handle_types & HANDLE_FABRIC) return NOT_SUPPORTED;
    if (!valid_device(prop->location.id)) return misuse(INVALID_DEVICE, __func__, "no such device");
    Device *device = &devices[prop->location.id];
    LOCKED;
    TRY(charge(device, size));
    *handle = next_handle++;
    insert(&physicals, (Range){*handle, 1, PHYSICAL, device, .bytes = size, .handles = 1,
                               .offset = take_file_range(size)});
    device->count.creates++;
    return OK;
}

static void free_if_unused(Range *physical) {
    if (physical->handles || physical->mappings) return;
    if (switches.real_memory)
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, physical->offset, physical->bytes);
    physical->device->count.bytes_in_use -= physical->bytes;
    erase(&physicals, physical);
}

API int cuMemRelease(uint64_t handle) {
    CHECK_FAULT(current);
    LOCKED;
    Range *physical = find(&physicals, handle, 1);
    if (!physical || !physical->handles) return misuse(INVALID_VALUE, __func__, "not a live handle");
    physical->device->count.releases++;
    physical->handles--;
    free_if_unused(physical);
    return OK;
}

API int cuMemRetainAllocationHandle(uint64_t *handle, void *address) {
    LOCKED;
    Range *mapping = find(&mappings, (uintptr_t)address, 1);
    if (!mapping) return INVALID_VALUE;
    mapping->physical->handles++;
    *handle = mapping->physical->start;
    return OK;
}

API int cuMemGetAllocationPropertiesFromHandle(AllocationProp *prop, uint64_t handle) {
    LOCKED;
    Range *physical = find(&physicals, handle, 1);
    if (!physical) return INVALID_VALUE;
    *prop = (AllocationProp){ALLOCATION_PINNED, .location = {LOCATION_DEVICE, physical->device->ordinal}};
    return OK;
}

API int cuMemMap(DevicePtr start, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
    CHECK_FAULT(current);
    LOCKED;
    Range *physical = find(&physicals, handle, 1), *space = find(&spaces, start, 1);
    if (!physical || !physical->handles) return misuse(INVALID_VALUE, __func__, "not a live handle");
    if (offset || size != physical->bytes) return misuse(NOT_SUPPORTED, __func__, "must map a whole handle");
    if (flags || start % GRANULE || !space || space->kind != RESERVATION || !contains(space, start, size))
        return misuse(INVALID_VALUE, __func__, "not an aligned range within one reservation");
    if (find(&mappings, start, size)) return misuse(INVALID_VALUE, __func__, "already mapped");
    back_range(start, size, physical);
    insert(&mappings, (Range){start, size, MAPPING, physical->device, .physical = physical});
    physical->mappings++;
    physical->device->count.maps++;
    return OK;
}

/* The first mapping of a range made of whole, adjacent mappings; otherwise NULL. */
static Range *whole_mappings(uintptr_t start, size_t size) {
    for (size_t done = 0; done != size;) {
        Range *mapping = find(&mappings, start + done, 1);
        if (!mapping || mapping->start != start + done || mapping->size > size - done) return NULL;
        done += mapping->size;
    }
    return size ? find(&mappings, start, 1) : NULL;
}

/* Access is tracked per mapping, not per accessing device. */
API int cuMemSetAccess(DevicePtr start, size_t size, const AccessDesc *access, size_t count) {
    CHECK_FAULT(current);
    if (!access || !count) return misuse(INVALID_VALUE, __func__, "no descriptors");
    for (size_t i = 0; i < count; i++)
        if (access[i].location.type != LOCATION_DEVICE || !valid_device(access[i].location.id))
            return misuse(INVALID_VALUE, __func__, "no such device");
    LOCKED;
    Range *mapping = whole_mappings(start, size);
    if (!mapping) return misuse(INVALID_VALUE, __func__, "not a run of whole mappings");
    mapping->device->count.set_accesses++;
    for (uintptr_t at = start; at != start + size; at += mapping->size) {
        mapping = find(&mappings, at, 1);
        for (size_t i = 0; i < count; i++)
            if (access[i].flags || access[i].location.id == mapping->device->ordinal)
                mapping->accessible = access[i].flags != 0;
        make_accessible(at, mapping->size, mapping->accessible);
    }
    return OK;
}

API int cuMemUnmap(DevicePtr start, size_t size) {
    CHECK_FAULT(current);
    Device *device = NULL;
    {
        LOCKED;
        Range *first = whole_mappings(start, size);
        if (first) device = first->device;
    }
    if (device) implicit_sync(device);
    LOCKED;
    if (!device || !whole_mappings(start, size))
        return misuse(INVALID_VALUE, __func__, "not a run of whole mappings");
    back_range(start, size, NULL);
    for (uintptr_t at = start; at != start + size;) {
        Range *mapping = find(&mappings, at, 1);
        at += mapping->size;
        mapping->physical->mappings--;
        free_if_unused(mapping->physical);
        erase(&mappings, mapping);
    }
    device->count.unmaps++;
    return OK;
}

/* ---- Pointer queries ---- */

/* The allocation, mapping or pinned range holding an address. */
static Range *locate(uintptr_t address) {
    Range *range = find(&spaces, address, 1);
    return range && range->kind == RESERVATION ? find(&mappings, address, 1) : range;
}

static bool on_host(const Range *range) { return range->kind == PINNED || range->kind == REGISTERED; }

/* MEMORY_DEVICE, MEMORY_HOST, or 0 for an address that the driver does not know. */
int classify_pointer(uintptr_t address, int *ordinal) {
    LOCKED;
    Range *range = locate(address);
    if (!range) return 0;
    *ordinal = range->device->ordinal;
    return on_host(range) ? MEMORY_HOST : MEMORY_DEVICE;
}

API int cuMemGetAddressRange_v2(DevicePtr *start, size_t *size, DevicePtr address) {
    LOCKED;
    Range *range = locate(address);
    if (!range) return NOT_FOUND;
    if (start) *start = range->start;
    if (size) *size = range->size;
    return OK;
}

API int cuPointerGetAttribute(void *out, int attribute, DevicePtr address) {
    enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_POINTER = 3, DEVICE_ORDINAL = 9 };
    int ordinal, type = classify_pointer(address, &ordinal);
    if (!type) return INVALID_VALUE;
    switch (attribute) {
    case CONTEXT: *(Device **)out = &devices[ordinal]; return OK;
    case MEMORY_TYPE: *(int *)out = type; return OK;
    case DEVICE_POINTER: *(DevicePtr *)out = address; return OK;
    case DEVICE_ORDINAL: *(int *)out = ordinal; return OK;
    default: return NOT_SUPPORTED;
    }
}

/* Classifies a range as classify_pointer() does, and fails if only part of it is usable on a device. */
int check_range(uintptr_t start, size_t size, int *type) {
    LOCKED;
    Range *range = find(&spaces, start, 1);
    *type = !range ? 0 : on_host(range) ? MEMORY_HOST : MEMORY_DEVICE;
    if (*type != MEMORY_DEVICE) return OK;
    if (range->kind == ALLOCATION)
        return contains(range, start, size) ? OK : misuse(INVALID_VALUE, "copy", "runs past its allocation");
    for (uintptr_t at = start; at - start < size; at = range->start + range->size)
        if (!(range = find(&mappings, at, 1)) || !range->accessible)
            return misuse(INVALID_VALUE, "copy", "touches unmapped or inaccessible memory");
    return OK;
}

RETURNS(cuMemExportToShareableHandle, NOT_SUPPORTED)
RETURNS(cuMemImportFromShareableHandle, NOT_SUPPORTED)
RETURNS(cuMemAllocAsync, NOT_SUPPORTED)
RETURNS(cuMemFreeAsync, NOT_SUPPORTED)
RETURNS(cuMemAllocManaged, NOT_SUPPORTED)
RETURNS(cuIpcGetMemHandle, NOT_SUPPORTED)
