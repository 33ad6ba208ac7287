#pragma once

#include <memory>
#include <utility>

#include "shardgrad/distributed/groups/process_group.h"
#include "shardgrad/distributed/strategies/parallel.h"

namespace shardgrad {
namespace dist {

/// Starts averaging a flat bucket of gradients over the group. Once the function that it returns
/// has run, the bucket holds the result.
using CommHook =
    std::function<std::function<void()>(const Tensor& bucket, const ProcessGroup& group)>;

/// A `CommHook` that averages the gradients in float16, which halves the traffic of float32.
std::function<void()> fp16_compress_hook(const Tensor& bucket, const ProcessGroup& group);
/// A `CommHook` that averages the gradients in bfloat16, which has float32's range but fewer
/// digits.
std::function<void()> bf16_compress_hook(const Tensor& bucket, const ProcessGroup& group);

/// How `DDP` groups and averages gradients.
struct DDPOptions {
  /// The size in MiB at which a bucket of gradients is full.
  double bucket_cap_mb = 25;
  /// Replaces the averaging of each bucket, which by default is an all-reduce in the bucket's
  /// dtype.
  CommHook comm_hook;
};

}  // namespace dist

namespace detail {
class OrderedSum;
/// Installs DDP's hooks on the model. In an exact run, each backward adds its gradients to the
/// `ordered` sum, and nothing is averaged.
void attach_ddp(const std::shared_ptr<nn::Module>& model, const dist::ProcessGroup& group,
                const dist::DDPOptions& options, std::shared_ptr<OrderedSum> ordered = {});
}  // namespace detail

namespace dist {

/// Distributed data parallelism: every rank holds the whole model, starting from rank 0's values.
/// When backward returns, the gradients are the average over the ranks. A parameter that some ranks
/// did not use counts as 0 there, and one that no rank used gets no gradient.
template <class T>
class DDP : public Parallel<T> {
 public:
  DDP(nn::Handle<T> model, const ProcessGroup& group, const DDPOptions& options = {})
      : Parallel<T>(std::move(model)) {
    detail::attach_ddp(this->shared(), group, options);
  }
};

template <class T>
DDP(std::unique_ptr<T>, const ProcessGroup&, const DDPOptions& = {}) -> DDP<T>;

}  // namespace dist
}  // namespace shardgrad
