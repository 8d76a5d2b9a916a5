// Sharing tensors between processes, as torch.multiprocessing does.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "common.h"

namespace clearway {

class Sharing {
 public:
  static ShareableHandle share(void* block) {
    start();
    ShareableHandle shared{};
    auto take = [&](const uint8_t* handle, size_t size, uint64_t offset) {
      shared.offset = static_cast<ptrdiff_t>(offset);
      shared.handle = (size == kVendorBytes ? kPlainPrefix : "") + std::string(handle, handle + size);
    };
    check(clearway_export(block, call<decltype(take)>, &take));
    return shared;
  }

  // Tensors with one handle share one import.
  std::shared_ptr<void> receive(std::string handle) {
    start();
    if (handle.size() == kVendorBytes + 2 && handle[1] == kPlainPrefix[1]) handle.erase(0, 2);
    const Key key{c10::cuda::current_device(), std::move(handle)};
    {
      std::lock_guard lock(mutex_);
      if (imports_.size() > sweep_above_) {
        std::erase_if(imports_, [](const auto& import) { return import.second.expired(); });
        sweep_above_ = 2 * imports_.size() + 64;
      }
      if (std::shared_ptr<void> known = imports_[key].lock()) return known;
    }
    void* address = nullptr;
    const auto import = own(clearway_import_release, [&](ClearwayImport** out) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(key.second.data());
      return clearway_import(key.first, bytes, key.second.size(), &address, out);
    });
    const std::shared_ptr<void> memory(import, address);
    std::lock_guard lock(mutex_);
    imports_[key] = memory;
    return memory;
  }

 private:
  using Key = std::pair<DeviceIndex, std::string>;
  static constexpr size_t kVendorBytes = 64;
  // PyTorch's own version and tag for a vendor's handle, so that a process without Clearway can receive it.
  static constexpr const char* kPlainPrefix =
      "\x01"
      "c";

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<void>> imports_;
  size_t sweep_above_ = 64;
};

} // namespace clearway
