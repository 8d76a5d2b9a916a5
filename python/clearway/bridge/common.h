// What every part of the bridge needs: PyTorch's names, and Clearway's statuses as PyTorch's exceptions.
#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "clearway.h"
#include "vendor.h"

namespace clearway {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::cuda::CUDAStream;
using c10::cuda::MempoolId_t;

// Starts Clearway unless it has started. C++ callers can reach the allocator before PyTorch initializes it.
void start();

// A size as PyTorch shows it.
inline std::string shown(uint64_t bytes) {
#if CLEARWAY_TORCH_MINOR >= 8
  return c10::CachingAllocator::format_size(bytes);
#else
  return c10::CachingDeviceAllocator::format_size(bytes);
#endif
}

// `requested` is the size of the allocation that failed, if one did.
[[noreturn, gnu::cold, gnu::noinline]] inline void raise(ClearwayStatus status, uint64_t requested = 0) {
  // Handlers in other libraries, and PyTorch's tests, look for these first words.
  TORCH_CHECK_WITH(
      OutOfMemoryError, status != CLEARWAY_STATUS_OUT_OF_MEMORY, "CUDA out of memory. ",
      requested ? "Tried to allocate " + (requested >> 60 ? "more than 1EB memory" : shown(requested)) + ". " : "",
      clearway_last_error());
  const std::string message = c10::str("Clearway: ", clearway_last_error());
#if CLEARWAY_TORCH_MINOR >= 8
  // These are the driver's refusals, and both vendors give them these codes.
  if (status == CLEARWAY_STATUS_UNSUPPORTED || status == CLEARWAY_STATUS_DEVICE_FAILED)
    throw c10::AcceleratorError(
        {__func__, __FILE__, __LINE__}, status == CLEARWAY_STATUS_UNSUPPORTED ? 801 : 999, message);
#endif
  TORCH_CHECK(false, message);
}

inline void check(ClearwayStatus status) {
  if (status != CLEARWAY_STATUS_OK) [[unlikely]]
    raise(status);
}

// What a callback caught during this thread's latest call, which raises it in place of its own failure.
inline thread_local std::exception_ptr thrown;

// Owns what `make` writes to its argument.
template <class T, class Make>
std::shared_ptr<T> own(ClearwayStatus (*release)(T*), Make make) {
  T* made = nullptr;
  check(make(&made));
  return {made, release};
}

// A lambda in the form of a C callback whose first argument is `&lambda`.
template <class Lambda, class... Arguments>
void call(void* lambda, Arguments... arguments) noexcept {
  (*static_cast<Lambda*>(lambda))(arguments...);
}

// Never destroyed, since tensors and Clearway's threads outlive static destructors.
template <class T>
T& the() {
  static T* const only = new T;
  return *only;
}

// Why allocating and freeing must do more than call Clearway.
enum SlowPath : unsigned { kPools = 1, kUncached = 2, kEvents = 4, kForked = 8 };
inline std::atomic<unsigned> slow_paths = 0;

inline void set_slow_path(SlowPath reason, bool on) {
  on ? slow_paths.fetch_or(reason) : slow_paths.fetch_and(~reason);
}

inline ClearwayLabel to_label(MempoolId_t pool) {
  return {pool.first, pool.second};
}

inline MempoolId_t to_pool(ClearwayLabel label) {
  return {label.first, label.second};
}

} // namespace clearway
