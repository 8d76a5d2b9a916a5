/* Plain device memory, pinned host memory, and what is known about an address. */
#include "ranges.h"

/* ---- Plain allocations ---- */

/* Above 1 MiB an allocation takes whole granules; below, multiples of 512 bytes. */
API int cuMemAlloc_v2(DevicePtr *out, size_t size) {
    NEED_CONTEXT();
    if (!size) return INVALID_VALUE;
    TRY(refuse_allocation(__func__));
    size_t bytes = size > device_capacity ? size : round_up(size, size > GRANULE / 2 ? GRANULE : 512);
    LOCKED;
    TRY(charge(current, bytes));
    if (!(*out = take_space(size, GRANULE, choose_address(size)))) {
        current->count.bytes_in_use -= bytes;
        return OUT_OF_MEMORY;
    }
    off_t offset = take_file_range(bytes);
    back_range(*out, size, memory_file, offset);
    make_accessible(*out, size, true);
    insert(&spaces, (Range){*out, size, ALLOCATION, current, .bytes = bytes, .offset = offset});
    current->count.allocs++;
    return OK;
}

/* Waits for the owning device, then frees an ALLOCATION, IMPORT or PINNED range. */
int free_range(uintptr_t start, Kind kind, const char *call) {
    if (!start) return OK;
    TRY(refuse_during_capture(call));
    Device *device = NULL;
    {
        LOCKED;
        Range *range = find_start(start, kind);
        if (range) device = range->device;
    }
    if (device) {
        TRY(refuse_release(device, call));
        implicit_sync(device, switches.free_blocks_launches);
    }
    LOCKED;
    Range *range = find_start(start, kind);
    if (!range || !device) return misuse(INVALID_VALUE, call, "not the start of a live allocation");
    munmap((void *)start, range->size);
    forget_address(start, range->size);
    range->device->count.bytes_in_use -= range->bytes;
    if (kind == PINNED) range->device->count.host_frees++;
    else if (kind == IMPORT) range->device->count.live_imports--;
    else wipe(range), range->device->count.frees++;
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
    TRY(refuse_allocation(__func__));
    *out = NULL;
    if (!size) return OK;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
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

static bool may_use(const Device *user, const Range *range) {
    if (!user || !switches.checked_access) return true;
    if (range->kind == MAPPING) return range->users >> user->ordinal & 1;
    return user == range->device || user->peers >> range->device->ordinal & 1;
}

/* Classifies a range as classify_pointer() does, and fails if only part of it is usable on a device:
 * on `user`, if that is not NULL. */
int check_range(uintptr_t start, size_t size, const Device *user, int *type) {
    LOCKED;
    Range *range = find(&spaces, start, 1);
    *type = !range ? 0 : on_host(range) ? MEMORY_HOST : MEMORY_DEVICE;
    if (*type != MEMORY_DEVICE) return OK;
    if (range->kind != RESERVATION) {
        if (!contains(range, start, size)) return misuse(INVALID_VALUE, "copy", "runs past its allocation");
        return may_use(user, range) ? OK : misuse(INVALID_VALUE, "copy", "touches a peer without peer access");
    }
    for (uintptr_t at = start; at - start < size; at = range->start + range->size)
        if (!(range = find(&mappings, at, 1)) || !range->accessible || !may_use(user, range))
            return misuse(INVALID_VALUE, "copy", "touches unmapped or inaccessible memory");
    return OK;
}

RETURNS(cuMemFreeAsync, NOT_SUPPORTED)
RETURNS(cuMemAllocManaged, NOT_SUPPORTED)
