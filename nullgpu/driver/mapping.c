/* Virtual memory management: reservations, physical handles and mappings. */
#include "ranges.h"

enum { ALLOCATION_PINNED = 1, LOCATION_DEVICE = 1, HANDLE_FABRIC = 8, RDMA_CAPABLE = 0xff00 };

/* Each mapping counts once for every device with access. */
static long grants;

uint64_t add_physical(Range physical) {
    static uintptr_t next_handle = 1;
    physical.start = next_handle++;
    physical.size = physical.handles = 1;
    physical.kind = PHYSICAL;
    return insert(&physicals, physical)->start;
}

API int cuMemGetAllocationGranularity(size_t *granularity, const AllocationProp *prop, int option) {
    (void)option;
    *granularity = PAGE;
    return prop ? OK : INVALID_VALUE;
}

API int cuMemAddressReserve(DevicePtr *out, size_t size, size_t alignment, DevicePtr hint, uint64_t flags) {
    CHECK_FAULT(current);
    if (!size || size % PAGE || hint % PAGE || alignment & (alignment - 1) || flags)
        return misuse(INVALID_VALUE, __func__, "bad size, alignment, address or flags");
    if (alignment < PAGE) alignment = PAGE;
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
    if (!size || size % PAGE || flags || !prop || prop->type != ALLOCATION_PINNED)
        return misuse(INVALID_VALUE, __func__, "bad size, type or flags");
    if (switches.odd_pages && prop->handle_types & HANDLE_FABRIC) return NOT_PERMITTED;
    if (prop->location.type != LOCATION_DEVICE || prop->handle_types & HANDLE_FABRIC) return NOT_SUPPORTED;
    if (!valid_device(prop->location.id)) return misuse(INVALID_DEVICE, __func__, "no such device");
    Device *device = &devices[prop->location.id];
    LOCKED;
    TRY(charge(device, size));
    *handle = add_physical((Range){.device = device, .bytes = size, .offset = take_file_range(size),
                                   .handle_types = prop->handle_types, .is_rdma = prop->flags & RDMA_CAPABLE});
    device->count.creates++;
    return OK;
}

static void free_if_unused(Range *physical) {
    if (physical->handles || physical->mappings) return;
    if (!(physical->exported || physical->imported) || leave_shared(physical)) wipe(physical);
    if (physical->imported) close(physical->file), physical->device->count.live_imports--;
    else physical->device->count.bytes_in_use -= physical->bytes;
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
    if (HIP) { /* Before ROCm 7.14 a map is queued on the default stream, and waited for. */
        NEED_CONTEXT();
        current->count.implicit_syncs++;
        wait_for_blocking_streams(current);
    }
    LOCKED;
    Range *physical = find(&physicals, handle, 1), *space = find(&spaces, start, 1);
    if (!physical || !physical->handles) return misuse(INVALID_VALUE, __func__, "not a live handle");
    if (offset || size != physical->bytes) return misuse(NOT_SUPPORTED, __func__, "must map a whole handle");
    if (flags || start % PAGE || !space || space->kind != RESERVATION || !contains(space, start, size))
        return misuse(INVALID_VALUE, __func__, "not an aligned range within one reservation");
    if (find(&mappings, start, size)) return misuse(INVALID_VALUE, __func__, "already mapped");
    if (physical->exported && physical->home && physical->home != start)
        return misuse(INVALID_VALUE, __func__, "an exported handle is mapped at a second address");
    if (switches.blank_remap && physical->home) back_range(start, size, -1, 0);
    else back_range(start, size, file_of(physical), physical->offset);
    physical->home = start;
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
        if (switches.broken_access || (switches.odd_pages && mapping->physical->is_rdma)) return UNKNOWN;
        for (size_t i = 0; i < count; i++) {
            unsigned bit = 1u << access[i].location.id;
            int change = !!access[i].flags - !!(mapping->users & bit);
            if (change > 0 && grants >= most_mappings) return OUT_OF_MEMORY;
            grants += change;
            mapping->users = access[i].flags ? mapping->users | bit : mapping->users & ~bit;
            if (access[i].flags || access[i].location.id == mapping->device->ordinal)
                mapping->accessible = access[i].flags != 0;
        }
        make_accessible(at, mapping->size, mapping->accessible);
    }
    return OK;
}

static void damage(uintptr_t address) {
    Range *neighbour = find(&mappings, address, 1);
    if (neighbour) wipe(neighbour->physical);
}

/* Unless switched, it waits for the owner, and on HIP for each device with access. */
API int cuMemUnmap(DevicePtr start, size_t size) {
    CHECK_FAULT(current);
    Device *device = NULL;
    unsigned users = 0;
    {
        LOCKED;
        Range *first = whole_mappings(start, size);
        if (first) device = first->device;
        for (Range *next = first; HIP && next && next->start < start + size;) {
            users |= next->users;
            next = find(&mappings, next->start + next->size, 1);
        }
    }
    if (device) {
        TRY(refuse_release(device, __func__));
        if (switches.checked_access && has_queued_transfer(start, size))
            return misuse(INVALID_VALUE, __func__, "queued work still uses the range");
        for (int i = 0; i < device_count && switches.unmap_waits; i++)
            if (&devices[i] == device || users >> i & 1) implicit_sync(&devices[i], false);
    }
    LOCKED;
    if (!device || !whole_mappings(start, size))
        return misuse(INVALID_VALUE, __func__, "not a run of whole mappings");
    back_range(start, size, -1, 0);
    if (switches.damaging_unmap) damage(start - 1), damage(start + size);
    for (uintptr_t at = start; at != start + size;) {
        Range *mapping = find(&mappings, at, 1);
        at += mapping->size;
        grants -= __builtin_popcount(mapping->users);
        mapping->physical->mappings--;
        free_if_unused(mapping->physical);
        erase(&mappings, mapping);
    }
    device->count.unmaps++;
    return OK;
}
