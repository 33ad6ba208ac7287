#pragma once

#include <memory>
#include <vector>

#include "shardgrad/distributed/strategies/parallel.h"

namespace shardgrad::dist {

/// One process, several devices. The model lives on the first. Each call copies its weights to a
/// replica on each other device, runs them all at once on parts of the batch, and joins the outputs
/// on the first; backward brings every gradient back there. That extra load is why DDP is faster.
///
/// Tensor arguments whose dimension 0 is as long as the first one's are divided, and others are
/// copied. Outputs are joined along dimension 0; a scalar is taken for a mean over the samples.
template <class T>
class DataParallel : public Parallel<T> {
 public:
  /// `factory()` makes the model, once for each device.
  template <class Factory>
  DataParallel(const Factory& factory, const std::vector<Device>& devices)
      : DataParallel(std::make_shared<detail::Replicas>(
            [&] { return nn::Handle<T>(factory()).shared(); }, devices)) {}

 private:
  explicit DataParallel(std::shared_ptr<detail::Replicas> replicas)
      : Parallel<T>(std::static_pointer_cast<T>(replicas->first())) {
    this->controls()->replicas = std::move(replicas);
  }
};

template <class Factory>
DataParallel(const Factory& factory, const std::vector<Device>&)
    -> DataParallel<std::remove_cvref_t<decltype(*factory())>>;

}  // namespace shardgrad::dist
