// The two calls of PyTorch's allocator that only its C++ users make: NCCL's and cuDNN's.
#include <c10/cuda/CUDACachingAllocator.h>

namespace allocator = c10::cuda::CUDACachingAllocator;

extern "C" {

void peer_attach_tracker(void (*tracker)(int action, size_t address, size_t size)) {
  allocator::attachAllocatorTraceTracker(
      [=](const allocator::TraceEntry& entry) { tracker(entry.action_, entry.addr_, entry.size_); });
}

size_t peer_largest_block(int device) {
  size_t largest = 0;
  allocator::cacheInfo(static_cast<c10::DeviceIndex>(device), &largest);
  return largest;
}
}
