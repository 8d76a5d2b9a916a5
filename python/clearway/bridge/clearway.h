/* Clearway's C ABI. Generated from crates/clearway-ffi: `UPDATE_HEADER=1 cargo test -p clearway-ffi`. */

#ifndef CLEARWAY_H
#define CLEARWAY_H

#include <stddef.h>
#include <stdint.h>

// How a call ended. Later versions may add values, so treat any other than `OK` as a failure.
typedef enum ClearwayStatus {
  // It succeeded.
  CLEARWAY_STATUS_OK = 0,
  // A request did not fit. The allocator stays usable.
  CLEARWAY_STATUS_OUT_OF_MEMORY = 1,
  // An argument or a setting is wrong, and the call did nothing.
  CLEARWAY_STATUS_INVALID_ARGUMENT = 2,
  // The backend or the device lacks something that the call needs.
  CLEARWAY_STATUS_UNSUPPORTED = 3,
  // The device has failed for good.
  CLEARWAY_STATUS_DEVICE_FAILED = 4,
  // Any other failure.
  CLEARWAY_STATUS_FAILED = 5,
} ClearwayStatus;

// A stream that Clearway allocates for.
typedef struct ClearwayStream ClearwayStream;

// One figure over time.
typedef struct ClearwayStat {
  // Its value now.
  uint64_t current;
  // Its highest value since the peaks were reset.
  uint64_t peak;
  // All that was added since the totals were reset.
  uint64_t added;
  // All that was removed since then.
  uint64_t removed;
} ClearwayStat;

// One figure for all blocks, and for each of the two size classes.
typedef struct ClearwayBySize {
  // Both classes.
  struct ClearwayStat all;
  // Blocks of up to 1 MiB.
  struct ClearwayStat small;
  // Larger blocks.
  struct ClearwayStat large;
} ClearwayBySize;

// A device's memory at one instant.
typedef struct ClearwayStats {
  // Blocks that have not been freed.
  struct ClearwayBySize allocations;
  // Their bytes, each rounded up to 512.
  struct ClearwayBySize allocated_bytes;
  // Those blocks, and the freed ones that are not yet known to be out of use by another stream.
  struct ClearwayBySize active_blocks;
  // Their bytes, each rounded up to 512.
  struct ClearwayBySize active_bytes;
  // Their bytes as they were asked for.
  struct ClearwayBySize requested_bytes;
  // What Clearway holds from the driver.
  struct ClearwayBySize reserved_bytes;
  // The pages or segments that make it up.
  struct ClearwayBySize pages;
  // Free stretches in pages that live blocks pin. It is sampled whenever statistics are read.
  struct ClearwayBySize inactive_split_blocks;
  // Their bytes, sampled likewise.
  struct ClearwayBySize inactive_split_bytes;
  // What is to be released once the device is idle.
  uint64_t pending_release_bytes;
  // Allocations that found the device full, and polled for pending memory.
  uint64_t waits;
  // Releases in which the driver blocked.
  uint64_t blocked_releases;
  // Out-of-memory errors.
  uint64_t out_of_memory_errors;
} ClearwayStats;

// A device's memory, from the side of a stream that wants more of it.
typedef struct ClearwayBudget {
  // The largest request that would succeed without waiting for queued work.
  uint64_t allocatable_bytes;
  // Cached memory that no live block touches.
  uint64_t releasable_bytes;
  // Memory that is freed, but that the stream cannot use until queued work has ended.
  uint64_t pending_bytes;
  // What the driver says is free.
  uint64_t driver_free_bytes;
  // What the driver says is in use, beyond what Clearway has reserved.
  uint64_t outside_bytes;
  // What Clearway has reserved.
  uint64_t reserved_bytes;
  // All of the device's memory.
  uint64_t total_bytes;
} ClearwayBudget;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Builds the runtime from the `CLEARWAY_*` variables, and touches no device.
//
// `backend` is "cuda", "hip" or "host", or null to leave the choice to `CLEARWAY_BACKEND`. Calling it again
// does nothing, and fails if it names another backend.
//
// # Safety
// `backend` is null or a C string.
enum ClearwayStatus clearway_start(const char *backend);

// Reads a device's statistics, with no driver call. A device that is not in use has only zeros.
//
// # Safety
// `size` bytes at `out` are writable. Pass `sizeof *out`.
enum ClearwayStatus clearway_stats(uint32_t device, struct ClearwayStats *out, size_t size);

// Makes each of a device's peaks its current value.
enum ClearwayStatus clearway_reset_peak_stats(uint32_t device);

// Makes each of a device's totals and counts of incidents zero.
enum ClearwayStatus clearway_reset_total_stats(uint32_t device);

// Reads the budget for allocations on a stream. It waits for no queued work.
//
// # Safety
// `stream` is live, and `size` bytes at `out` are writable. Pass `sizeof *out`.
enum ClearwayStatus clearway_budget(const struct ClearwayStream *stream,
                                    struct ClearwayBudget *out,
                                    size_t size);

// Reads the most that Clearway may reserve on a device: its limit, or else all of its memory.
// It opens the device.
//
// # Safety
// `limit` and `total` are writable.
enum ClearwayStatus clearway_memory_limit(uint32_t device, uint64_t *limit, uint64_t *total);

// Sets the most that Clearway may reserve on a device, and opens it. `UINT64_MAX` lifts the limit.
enum ClearwayStatus clearway_set_memory_limit(uint32_t device, uint64_t bytes);

// Lets work on `device` use the memory of `owner` directly, and opens both.
enum ClearwayStatus clearway_enable_peer_access(uint32_t device, uint32_t owner);

// Starts allocating for a vendor's stream, such as a `CUstream`, and opens its device.
//
// A null handle is the default stream. Adopting a handle twice gives two references to one stream.
//
// # Safety
// The handle is a stream of that device, and is not destroyed before `clearway_stream_release`.
// `out` is writable.
enum ClearwayStatus clearway_stream_adopt(uint32_t device, void *handle, struct ClearwayStream **out);

// Drops a reference to a stream. Its blocks stay valid. Null is ignored.
//
// # Safety
// `stream` is null, or came from `clearway_stream_adopt` and is not used again.
enum ClearwayStatus clearway_stream_release(struct ClearwayStream *stream);

// Allocates memory for work on a stream. Zero bytes give null.
//
// On a full device it polls for pending memory, for at most `CLEARWAY_OOM_WAIT`.
//
// # Safety
// `stream` is live, and `out` is writable.
enum ClearwayStatus clearway_alloc(const struct ClearwayStream *stream, uint64_t bytes, void **out);

// Frees memory from `clearway_alloc`. It never blocks, and null is ignored.
//
// # Safety
// No work that is queued from now on uses the memory. Work that is queued already either is on a
// recorded stream, or is ordered before later work on the stream that allocated it.
enum ClearwayStatus clearway_free(void *address);

// Notes that work on `stream` uses a block. Once freed, the block is not reused until the work that
// `stream` had queued at the free has ended.
//
// # Safety
// `stream` is live.
enum ClearwayStatus clearway_record_stream(void *address, const struct ClearwayStream *stream);

// Has the cache of every device in use released. It gives `own_device` (negative for none) up to
// `CLEARWAY_EMPTY_CACHE_WAIT` to become idle, and never waits for another busy device.
enum ClearwayStatus clearway_empty_cache(int32_t own_device);

// The message of this thread's latest failure. It is valid until the thread's next one, and never null.
const char *clearway_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CLEARWAY_H */
