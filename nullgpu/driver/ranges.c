/* The trees of ranges, and the system's memory behind them. */
#include "ranges.h"
#include <search.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
void *spaces, *mappings, *physicals;
int memory_file = -1;
static off_t file_size;

/* Overlapping ranges compare equal, so a search finds any overlap. */
static int compare(const void *left, const void *right) {
    const Range *a = left, *b = right;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

Range *find(void **tree, uintptr_t start, size_t size) {
    Range key = {.start = start, .size = size}, **found = tfind(&key, tree, compare);
    return found ? *found : NULL;
}

Range *find_start(uintptr_t start, Kind kind) {
    Range *range = find(&spaces, start, 1);
    return range && range->start == start && range->kind == kind ? range : NULL;
}

Range *insert(void **tree, Range value) {
    Range *range = malloc(sizeof *range);
    if (!range) abort();
    *range = value;
    if (!tsearch(range, tree, compare)) abort();
    return range;
}

void erase(void **tree, Range *range) {
    tdelete(range, tree, compare);
    free(range);
}

int charge(Device *device, size_t bytes) {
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
uintptr_t take_space(size_t size, size_t alignment, uintptr_t hint) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (size > (size_t)1 << 47 || alignment > (size_t)1 << 47) return 0;
    size = round_up(size, 4096);
    if (!hint && switches.rising_addresses) {
        static uintptr_t top = (uintptr_t)1 << 40;
        hint = round_up(top, alignment);
        top = hint + size;
    }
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

void make_accessible(uintptr_t start, size_t size, bool accessible) {
    if (switches.real_memory)
        require(!mprotect((void *)start, size, accessible ? PROT_READ | PROT_WRITE : PROT_NONE), "nullgpu: mprotect");
}

/* Takes room in the file of real memory. Offsets are never reused. */
off_t extend_file(size_t size) {
    size = round_up(size, 4096);
    if (memory_file < 0) memory_file = memfd_create("nullgpu", MFD_CLOEXEC);
    require(memory_file >= 0 && !ftruncate(memory_file, file_size += size), "nullgpu: memfd");
    return file_size - size;
}

off_t take_file_range(size_t size) { return switches.real_memory ? extend_file(size) : 0; }

/* Zeroes an ALLOCATION or PHYSICAL range, which gives its RAM back. */
void wipe(const Range *range) {
    if (switches.real_memory)
        fallocate(file_of(range), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, range->offset, round_up(range->bytes, 4096));
}

/* Puts a part of a file, or with -1 fresh zeros, behind a range, which is left inaccessible. */
void back_range(uintptr_t start, size_t size, int file, off_t offset) {
    if (!switches.real_memory) return;
    int flags = MAP_FIXED | MAP_NORESERVE | (file >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS);
    require(mmap((void *)start, size, PROT_NONE, flags, file, offset) != MAP_FAILED, "nullgpu: mmap");
}

/* The conservative reading of calls that may synchronize: they always do. */
void implicit_sync(Device *device, bool blocks_launches) {
    device->count.implicit_syncs++;
    note_device_wait(RELEASE, device);
    wait_until_idle(device, blocks_launches);
}
