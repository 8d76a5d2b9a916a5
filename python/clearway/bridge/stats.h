// Clearway's statistics under PyTorch's names.
#pragma once

#include "common.h"

namespace clearway {

inline c10::CachingAllocator::StatArray translate(const ClearwayBySize& figure) {
  auto one = [](const ClearwayStat& from) {
    c10::CachingAllocator::Stat to;
    to.current = static_cast<int64_t>(from.current);
    to.peak = static_cast<int64_t>(from.peak);
    to.allocated = static_cast<int64_t>(from.added);
    to.freed = static_cast<int64_t>(from.removed);
    return to;
  };
  return {one(figure.all), one(figure.small), one(figure.large)};
}

// No block is too large to split and no device is ever synchronized, so those figures stay at zero.
inline DeviceStats read_stats(DeviceIndex device) {
  start();
  ClearwayStats from;
  check(clearway_stats(device, &from, sizeof from));
  DeviceStats to;
  to.allocation = translate(from.allocations);
  to.segment = translate(from.pages);
  to.active = translate(from.active_blocks);
  to.inactive_split = translate(from.inactive_split_blocks);
  to.allocated_bytes = translate(from.allocated_bytes);
  to.reserved_bytes = translate(from.reserved_bytes);
  to.active_bytes = translate(from.active_bytes);
  to.inactive_split_bytes = translate(from.inactive_split_bytes);
  to.requested_bytes = translate(from.requested_bytes);
  to.num_alloc_retries = static_cast<int64_t>(from.waits);
  to.num_ooms = static_cast<int64_t>(from.out_of_memory_errors);
  to.num_device_alloc = static_cast<int64_t>(from.pages.all.added);
  to.num_device_free = static_cast<int64_t>(from.pages.all.removed);
  to.max_split_size = -1; // PyTorch's value for "any block may be split"
#if CLEARWAY_TORCH_MINOR >= 13
  auto visit = [&](ClearwayLabel pool, const ClearwayBySize* reserved) {
    to.reserved_bytes_by_private_pools[to_pool(pool)] = translate(*reserved);
  };
  check(clearway_pool_stats(device, call<decltype(visit)>, &visit));
#endif
  return to;
}

} // namespace clearway
