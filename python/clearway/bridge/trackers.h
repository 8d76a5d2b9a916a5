// PyTorch's trace trackers, which NCCL uses to register segments. They run under none of Clearway's locks.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "common.h"

namespace clearway {

class Trackers {
 public:
  void attach(AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
    any_ = true;
  }

  bool any() const { return any_; }

  // Keeps a block's event for `flush`, since it arrives under the device's lock.
  void queue(const TraceEntry& entry) {
    std::lock_guard lock(mutex_);
    queues_[entry.device_].push_back(entry);
  }

  // Waits for no other thread: one that is delivering takes that device's events along.
  void flush() {
    for (DeviceIndex device = 0; any_ && device < c10::cuda::device_count(); device++) flush(device);
  }

  // Returns once every tracker has heard of a range, after that device's events before it.
  void announce(const TraceEntry& entry) {
    {
      std::lock_guard delivering(deliveries_[entry.device_]);
      deliver(entry.device_, &entry);
    }
    flush(entry.device_);
  }

 private:
  void flush(DeviceIndex device) {
    while (has_queued(device)) {
      std::unique_lock delivering(deliveries_[device], std::try_to_lock);
      if (!delivering) return;
      deliver(device, nullptr);
    }
  }

  bool has_queued(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    return !queues_[device].empty();
  }

  void deliver(DeviceIndex device, const TraceEntry* last) {
    std::unique_lock lock(mutex_);
    std::vector<TraceEntry> entries = std::exchange(queues_[device], {});
    const std::vector<AllocatorTraceTracker> trackers = trackers_;
    lock.unlock();
    if (last) entries.push_back(*last);
    for (const TraceEntry& entry : entries) {
      for (const AllocatorTraceTracker& tracker : trackers) {
        // The caller may be a destructor or Clearway's reaper, with nobody to raise to.
        try {
          tracker(entry);
        } catch (const std::exception& error) {
          TORCH_WARN("an allocator trace tracker failed: ", error.what());
        }
      }
    }
  }

  std::atomic<bool> any_ = false;
  std::array<std::recursive_mutex, C10_COMPILE_TIME_MAX_GPUS> deliveries_;
  std::mutex mutex_;
  std::vector<AllocatorTraceTracker> trackers_;
  std::array<std::vector<TraceEntry>, C10_COMPILE_TIME_MAX_GPUS> queues_;
};

} // namespace clearway
