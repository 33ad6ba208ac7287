#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace cuda_sim {

/// A kernel with its own copy of the arguments.
struct KernelCall {
  const void* kernel = nullptr;
  std::function<void()> run_thread;
  /// As the device would lay the parameters out.
  std::size_t parameter_bytes = 0;
  /// The arguments that are pointers.
  std::vector<const void*> pointers;
  /// The bytes of the arguments that may hold pointers, these included.
  std::vector<std::span<const std::byte>> arguments;

  template <class T>
  void describe(const T& argument) {
    static_assert(std::is_trivially_destructible_v<T>, "a kernel's arguments are copied as bytes");
    // NOLINTNEXTLINE(bugprone-sizeof-expression): an argument may be a pointer
    parameter_bytes = (parameter_bytes + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    if constexpr (std::is_convertible_v<T, const void*> && std::is_pointer_v<T>) {
      pointers.push_back(argument);
    }
    if constexpr (alignof(T) >= alignof(void*)) {
      arguments.push_back(std::as_bytes(std::span(&argument, 1)));
    }
  }
};

cudaError_t launch(const cudaLaunchConfig_t* config, KernelCall call);

}  // namespace cuda_sim

/// Replaces cudaLaunchKernelEx, which loses the parameters' types before it reaches the runtime.
template <class... Parameters, class... Arguments>
cudaError_t cuda_sim_launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                            Arguments&&... arguments) {
  const auto copies =
      std::make_shared<const std::tuple<Parameters...>>(std::forward<Arguments>(arguments)...);
  cuda_sim::KernelCall call;
  call.kernel = reinterpret_cast<const void*>(kernel);
  call.run_thread = [kernel, copies] { std::apply(kernel, *copies); };
  std::apply([&](const auto&... copy) { (call.describe(copy), ...); }, *copies);
  return cuda_sim::launch(config, std::move(call));
}

/// The runtime's header has this overload only for nvcc.
template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute attribute,
                                 int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}
