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

/// Gradients travel in 16 bits, which halves the traffic.
std::function<void()> fp16_compress_hook(const Tensor& bucket, const ProcessGroup& group);
std::function<void()> bf16_compress_hook(const Tensor& bucket, const ProcessGroup& group);

struct DDPOptions {
  /// The size in MiB at which a bucket of gradients is full.
  double bucket_cap_mb = 25;
  /// By default, an all-reduce of the bucket itself.
  CommHook comm_hook;
};

}  // namespace dist

namespace detail {
class OrderedSum;
/// With `ordered`, every backward is added to that sum, and nothing is averaged.
void attach_ddp(const std::shared_ptr<nn::Module>& model, const dist::ProcessGroup& group,
                const dist::DDPOptions& options, std::shared_ptr<OrderedSum> ordered = {});
}  // namespace detail

namespace dist {

/// Every rank holds the whole model, starting from rank 0's values. When backward returns, the
/// gradients are the average over the ranks. A parameter that some ranks did not use counts as 0
/// there, and one that no rank used gets no gradient.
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
