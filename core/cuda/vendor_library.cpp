#include <dlfcn.h>

#include "shardgrad/core/cuda/runtime.h"

namespace shardgrad::detail {

VendorLibrary::VendorLibrary(const char* soname, const char* probe) : soname_(soname) {
  if (dlsym(RTLD_DEFAULT, probe) != nullptr) {
    handle_ = dlopen(nullptr, RTLD_NOW);
    return;
  }
  handle_ = dlopen(soname, RTLD_NOW);
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();
  handle_ = dlopen(fmt::format("{}/{}", SHARDGRAD_CUDA_LIBRARY_DIR, soname).c_str(), RTLD_NOW);
  check(handle_ != nullptr, "CUDA: cannot load {}; add its folder to LD_LIBRARY_PATH: {}", soname,
        reason);
}

void* VendorLibrary::find(const char* name) const {
  void* function = dlsym(handle_, name);
  check(function != nullptr, "CUDA: {} has no function {}; it may be too old", soname_, name);
  return function;
}

}  // namespace shardgrad::detail
