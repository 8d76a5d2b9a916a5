// PYTORCH_ALLOC_CONF and its older names, as PyTorch has parsed them.
#pragma once

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <optional>
#include <string>

#include "common.h"

namespace clearway {

using c10::CachingAllocator::AcceleratorAllocatorConfig;

// What the allocator is called on this thread. PyTorch asserts, as it parses the key `backend`, that the allocator
// in use has that name, so for that moment it has.
inline thread_local const std::string* borrowed_name = nullptr;

template <class Parse>
void under_the_name_in(const std::string& settings, Parse parse) {
  const c10::CachingAllocator::ConfigTokenizer tokens(settings);
  const auto give_back = c10::make_scope_exit([] { borrowed_name = nullptr; });
  for (size_t at = 0; at + 2 < tokens.size(); at = tokens.skipKey(at) + 2)
    if (tokens[at] == "backend") borrowed_name = &tokens[at + 2];
  parse();
}

// PyTorch parses the variable at the first use of its settings, and raises its own error for a bad value.
inline void let_pytorch_parse_the_variable() {
  std::optional<std::string> settings = c10::utils::get_env("PYTORCH_CUDA_ALLOC_CONF");
#ifdef USE_ROCM
  if (!settings) settings = c10::utils::get_env("PYTORCH_HIP_ALLOC_CONF");
#endif
  if (!settings) settings = c10::utils::get_env("PYTORCH_ALLOC_CONF");
  under_the_name_in(settings.value_or(""), [] { CUDAAllocatorConfig::instance(); });
}

// For the settings that a program changes with `_set_allocator_settings`.
inline void wrap_pytorchs_parser() {
  auto& hook = AcceleratorAllocatorConfig::getConfigParserHook();
  if (!hook) return;
  hook = [parse = hook](const std::string& settings) {
    let_pytorch_parse_the_variable();
    under_the_name_in(settings, [&] { parse(settings); });
  };
}

// The memory mode that the program's settings ask for, or else `mode`. Null is the device's own default. It warns
// of the keys that mean nothing here.
inline const char* read_config(const char* mode) {
  const c10::CachingAllocator::ConfigTokenizer tokens(AcceleratorAllocatorConfig::last_allocator_settings());
  let_pytorch_parse_the_variable();
  std::string ignored;
  for (size_t at = 0; at + 2 < tokens.size(); at = tokens.skipKey(at) + 2) {
    const std::string &key = tokens[at], &value = tokens[at + 2];
    // PyTorch's own allocator still serves pinned memory, and Clearway never calls the driver under a lock.
    const bool holds = key.starts_with("pinned_") || key.starts_with("release_lock_on_") ||
                       key.starts_with("throw_on_") || key == "per_process_memory_fraction" ||
                       (key == "backend" && value == "native");
    if (key == "expandable_segments") {
      // Programs set it on any machine, so it does not turn on mapping calls that are not trusted by default.
      mode = value == "True" ? nullptr : "segment";
    } else if (!holds) {
      ignored += (ignored.empty() ? "" : ", ") + key;
    }
  }
  if (!ignored.empty())
    TORCH_WARN("Clearway has no use for these keys of PYTORCH_ALLOC_CONF, and ignores them: ", ignored);
  // With this hook NCCL registers every segment, and it mishandles mapped ranges.
  for (const char* hook :
       {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}) {
    const std::string value = c10::utils::get_env(hook).value_or("");
    if (!value.empty() && std::string_view("1yYtT").find(value[0]) != std::string_view::npos) mode = "segment";
  }
  return mode;
}

// The memory mode and the limit are set once, so a later change of PyTorch's settings cannot reach them.
inline void notice_new_config() {
  static const std::string first = AcceleratorAllocatorConfig::last_allocator_settings();
  const std::string now = AcceleratorAllocatorConfig::last_allocator_settings();
  if (now == first) return;
  TORCH_WARN_ONCE(
      "Clearway reads the allocator's settings when CUDA starts, and ignores the change to '", now,
      "'. Use PYTORCH_ALLOC_CONF, or a MemPool for tensors that must not be in mapped memory");
}

inline AllocatorConfigInfo describe_config() {
  AllocatorConfigInfo config{};
  config.garbage_collection_threshold = AcceleratorAllocatorConfig::garbage_collection_threshold();
  config.max_split_size = AcceleratorAllocatorConfig::max_split_size();
  config.expandable_segments = AcceleratorAllocatorConfig::use_expandable_segments();
  config.last_allocator_settings = AcceleratorAllocatorConfig::last_allocator_settings();
  config.roundup_power2_divisions = AcceleratorAllocatorConfig::roundup_power2_divisions();
  config.pinned_num_register_threads = CUDAAllocatorConfig::pinned_num_register_threads();
  config.release_lock_on_malloc = CUDAAllocatorConfig::release_lock_on_cudamalloc();
  config.pinned_use_host_register = CUDAAllocatorConfig::pinned_use_cuda_host_register();
  config.graph_capture_record_stream_reuse = CUDAAllocatorConfig::graph_capture_record_stream_reuse();
#if CLEARWAY_TORCH_MINOR >= 13
  config.max_round_threshold = AcceleratorAllocatorConfig::pinned_max_round_threshold();
  config.max_cached_size = AcceleratorAllocatorConfig::pinned_max_cached_size();
#endif
  return config;
}

} // namespace clearway
