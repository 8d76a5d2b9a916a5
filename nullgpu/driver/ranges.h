/* The ranges of addresses and of physical memory that the driver has handed out.
 *
 * Device memory is inaccessible address space: it costs no RAM, and a host
 * access to it faults. With `real_memory` it holds bytes: allocations and
 * physical handles are ranges of one sparse file, so that two mappings, or two
 * processes, can share them. Pinned host memory is ordinary memory.
 */
#pragma once
#include "nullgpu.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

typedef enum { ALLOCATION, IMPORT, RESERVATION, MAPPING, PHYSICAL, PINNED, REGISTERED } Kind;

typedef struct Range {
    uintptr_t start;        /* for PHYSICAL, the handle */
    size_t size;
    Kind kind;
    Device *device;
    size_t bytes;           /* ALLOCATION, PHYSICAL: what it takes from the device */
    off_t offset;           /* ALLOCATION, PHYSICAL: its place in the file of real memory */
    int handles, mappings;  /* PHYSICAL: it lives while either is non-zero */
    int handle_types;       /* PHYSICAL: how it may be exported */
    bool is_rdma;           /* PHYSICAL */
    bool exported;          /* PHYSICAL: it may no longer move */
    bool imported;          /* PHYSICAL: another process made it, and it takes nothing from the device */
    int file;               /* PHYSICAL, if imported: that process's file of real memory */
    uintptr_t home;         /* PHYSICAL: where it was last mapped, or 0 */
    struct Range *physical; /* MAPPING: what backs it */
    bool accessible;        /* MAPPING: cuMemSetAccess has been called */
    unsigned users;         /* MAPPING: a bit for each device that was granted access */
} Range;

/* Guards the three trees of disjoint ranges. It is never held while waiting. */
#define lock range_lock
extern pthread_mutex_t lock;
extern void *spaces, *mappings, *physicals;
extern int memory_file;

static inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
static inline bool contains(const Range *range, uintptr_t start, size_t size) {
    return start >= range->start && size <= range->size && start - range->start <= range->size - size;
}

/* ranges.c. implicit_sync() and free_range() are called without the lock, and the rest with it. */
Range *find(void **tree, uintptr_t start, size_t size);
Range *find_start(uintptr_t start, Kind kind);
Range *insert(void **tree, Range value);
void erase(void **tree, Range *range);
int charge(Device *device, size_t bytes);
uintptr_t take_space(size_t size, size_t alignment, uintptr_t hint);
void make_accessible(uintptr_t start, size_t size, bool accessible);
off_t extend_file(size_t size);
off_t take_file_range(size_t size);
void wipe(const Range *range);
void back_range(uintptr_t start, size_t size, int file, off_t offset);
void implicit_sync(Device *device, bool blocks_launches);

static inline int file_of(const Range *range) { return range->imported ? range->file : memory_file; }

/* mapping.c, with the lock held. */
uint64_t add_physical(Range physical);

/* sharing.c, with the lock held. */
bool leave_shared(const Range *physical);

/* memory.c */
int free_range(uintptr_t start, Kind kind, const char *call);
