// PyTorch's trace trackers, which NCCL uses to register segments. They run under none of Clearway's locks.
#pragma once

#include <mutex>
#include <vector>

#include "common.h"

namespace clearway {

class Trackers {
 public:
  void attach(AllocatorTraceTracker tracker) {
    std::lock_guard lock(queue_mutex_);
    trackers_.push_back(std::move(tracker));
    any_ = true;
  }

  bool any() const { return any_; }

  // Keeps a block's event for `flush`, since it arrives under the device's lock.
  void queue(const TraceEntry& entry) {
    std::lock_guard lock(queue_mutex_);
    queue_.push_back(entry);
  }

  // Waits for no other thread: one that is delivering takes these events along.
  void flush() {
    while (any_ && has_queued()) {
      std::unique_lock delivering(delivery_mutex_, std::try_to_lock);
      if (!delivering) return;
      deliver(nullptr);
    }
  }

  // Returns once every tracker has heard of a range, after the events before it.
  void announce(const TraceEntry& entry) {
    {
      std::lock_guard delivering(delivery_mutex_);
      deliver(&entry);
    }
    flush();
  }

 private:
  bool has_queued() {
    std::lock_guard lock(queue_mutex_);
    return !queue_.empty();
  }

  void deliver(const TraceEntry* last) {
    std::unique_lock lock(queue_mutex_);
    std::vector<TraceEntry> entries = std::exchange(queue_, {});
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
  std::recursive_mutex delivery_mutex_;
  std::mutex queue_mutex_;
  std::vector<AllocatorTraceTracker> trackers_;
  std::vector<TraceEntry> queue_;
};

} // namespace clearway
