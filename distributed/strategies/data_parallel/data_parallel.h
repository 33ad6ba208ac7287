#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardgrad/distributed/strategies/parallel.h"

namespace shardgrad {
namespace detail {
/// Returns the first model that the factory makes, which owns the others.
std::shared_ptr<nn::Module> make_replicated(
    const std::function<std::shared_ptr<nn::Module>()>& factory,
    const std::vector<Device>& devices);
}  // namespace detail

namespace dist {

/// Data parallelism in one process, on several devices. The model lives on the first device. Each
/// call copies its weights to a replica on each other device, runs all replicas at once on parts of
/// the batch, and joins the outputs on the first device. Backward runs the replicas at once too,
/// and brings every gradient back to the first device. That device's extra load is why DDP is
/// faster.
///
/// Tensor arguments whose dimension 0 is as long as the first argument's are divided, and others
/// are copied. Outputs are joined along dimension 0; a scalar is taken for a mean over the samples.
/// Forward hooks run for every replica, on its part of the batch and one at a time.
template <class T>
class DataParallel : public Parallel<T> {
 public:
  /// `factory()` makes the model, once for each device.
  template <class Factory>
  DataParallel(const Factory& factory, const std::vector<Device>& devices)
      : Parallel<T>(std::static_pointer_cast<T>(
            detail::make_replicated([&] { return nn::Handle<T>(factory()).shared(); }, devices))) {}
};

template <class Factory>
DataParallel(const Factory& factory, const std::vector<Device>&)
    -> DataParallel<std::remove_cvref_t<decltype(*factory())>>;

}  // namespace dist
}  // namespace shardgrad
