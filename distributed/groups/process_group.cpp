#include "shardgrad/distributed/groups/process_group.h"

#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/split/tag.h"
#include "shardgrad/core/cuda.h"
#include "shardgrad/core/trace.h"
#include "shardgrad/distributed/groups/communicator.h"

namespace shardgrad::dist {
namespace {

using detail::Array;
using detail::check;

const Array& readable(const char* op, const Tensor& tensor) {
  if (detail::split::positions_of(tensor) != nullptr)
    detail::split::refuse(op, tensor, "take a tensor with split positions");
  check(tensor.is_contiguous(), "{}: needs a contiguous tensor, got shape {} with strides {}", op,
        tensor.shape(), tensor.strides());
  return detail::held_array(tensor);
}

const Array& writable(const char* op, const Tensor& tensor) {
  const Array& array = readable(op, tensor);
  array.storage().bump_version();
  return array;
}

bool apart(std::span<std::byte> a, std::span<std::byte> b) {
  return !std::less()(a.data(), b.data() + b.size()) || !std::less()(b.data(), a.data() + a.size());
}

/// `part` may be this rank's own part of `whole`, but cannot overlap it in any other way.
void check_parts(const char* op, const Tensor& whole, const Tensor& part,
                 const ProcessGroup& group) {
  check(whole.dtype() == part.dtype(), "{}: dtypes differ: {} and {}", op, whole.dtype(),
        part.dtype());
  check(whole.numel() == part.numel() * group.size(), "{}: {} is not {} times the size of {}", op,
        whole.shape(), group.size(), part.shape());
  check(whole.device() == part.device(), "{}: tensors are on different devices: {} and {}", op,
        whole.device(), part.device());
  const std::span all = readable(op, whole).bytes();
  const std::span own = readable(op, part).bytes();
  check(apart(own, all) || own.data() == all.data() + group.rank() * own.size(),
        "{}: the tensors overlap, but not in this rank's own part", op);
}

/// The values that a collective takes for `x`: this rank's part if `x` is split, and this rank's
/// term if `x` is a sum over a split dimension.
Tensor own_values(const Tensor& x, const ProcessGroup& group) {
  return detail::wrap(
      detail::held_array(detail::split::hand_over(x, detail::Communicator::of(group)->members())));
}

void check_peer(const char* op, int peer, const ProcessGroup& group) {
  check(peer >= 0 && peer < group.size() && peer != group.rank(),
        "{}: the peer must be another rank of the {}, got {}", op, group.size(), peer);
}

Shape row_shape(const Tensor& rows) {
  return rows.dim() == 0 ? Shape() : Shape(rows.shape().begin() + 1, rows.shape().end());
}

/// The rows' dtype and shape as a label. The ranks compare labels, so a mismatch throws.
std::string describe_rows(const char* op, const Tensor& rows) {
  check(row_shape(rows).numel() > 0, "{}: a row must have elements, got shape {}", op,
        rows.shape());
  return fmt::format("{} rows of shape {}", rows.dtype(), row_shape(rows));
}

Tensor as_rows_like(const Array& flat, const Tensor& rows) {
  Shape shape = rows.dim() == 0 ? Shape{1} : rows.shape();
  shape[0] = flat.numel() / row_shape(rows).numel();
  return detail::wrap(flat.view(shape));
}

}  // namespace

bool Work::is_completed() const {
  return !submitted_ ||
         (submitted_->done.reached() && (!submitted_->ticket || submitted_->ticket->finished()));
}

void Work::wait() {
  if (!submitted_) return;
  detail::Waiting& waiting = detail::Waiting::of_this_rank();
  const auto& [done, arrays, ticket, surprise] = *submitted_;
  const Device device = ticket ? ticket->device() : arrays.empty() ? cpu : arrays[0].device();
  const auto keep_in_step = [&] {
    if (waiting.in_step_with_gpu && device.type == DeviceType::cuda) cuda::synchronize(device);
  };
  keep_in_step();
  const TraceScope span("wait", "wait");
  const auto started = detail::Clock::now();
  // A collective that was foreseen may go to NCCL first, and be checked afterwards.
  if (ticket) surprise.wait();
  if (!ticket || !ticket->hurry(done)) done.wait();
  if (ticket) ticket->join();
  keep_in_step();
  waiting.total += detail::Clock::now() - started;
  submitted_ = nullptr;
}

int ProcessGroup::rank() const { return communicator_->rank(); }
int ProcessGroup::size() const { return communicator_->size(); }
int ProcessGroup::local_rank() const { return communicator_->settings().local_rank; }
int ProcessGroup::local_size() const { return communicator_->settings().local_size; }
std::string ProcessGroup::backend(Device device) const { return communicator_->backend(device); }
CommStats ProcessGroup::stats() const { return communicator_->stats(); }

ProcessGroup ProcessGroup::split(int color, int key) const {
  return ProcessGroup(communicator_->split(color, key));
}

void ProcessGroup::configure(const GroupOptions& options) const {
  const Link link = options.simulated_link.value_or(Link{});
  check(link.latency_seconds >= 0 && link.latency_seconds < 1e6 && link.bytes_per_second >= 1,
        "configure: a link needs a latency from 0 to 1e6 s and at least a byte per second, got {} "
        "and {}",
        link.latency_seconds, link.bytes_per_second);
  communicator_->configure(options);
}

Work ProcessGroup::send_async(const Tensor& tensor, int destination, std::string_view label) const {
  if (detail::tagged(tensor)) return send_async(own_values(tensor, *this), destination, label);
  check_peer("send", destination, *this);
  return communicator_->transfer(readable("send", tensor), rank(), destination, label);
}

Work ProcessGroup::recv_async(const Tensor& tensor, int source, std::string_view label) const {
  check_peer("recv", source, *this);
  return communicator_->transfer(writable("recv", tensor), source, rank(), label);
}

Work ProcessGroup::all_reduce_async(const Tensor& tensor, ReduceOp op,
                                    std::string_view label) const {
  detail::split::hand_over_in_place(tensor, communicator_->members());
  return communicator_->all_reduce(writable("all_reduce", tensor), op, label);
}

Work ProcessGroup::all_gather_async(const Tensor& output, const Tensor& input,
                                    std::string_view label) const {
  if (detail::tagged(input)) return all_gather_async(output, own_values(input, *this), label);
  check_parts("all_gather", output, input, *this);
  return communicator_->all_gather(writable("all_gather", output), detail::held_array(input),
                                   label);
}

Work ProcessGroup::reduce_scatter_async(const Tensor& output, const Tensor& input, ReduceOp op,
                                        std::string_view label) const {
  if (detail::tagged(input))
    return reduce_scatter_async(output, own_values(input, *this), op, label);
  check_parts("reduce_scatter", input, output, *this);
  return communicator_->reduce_scatter(writable("reduce_scatter", output),
                                       detail::held_array(input), op, label);
}

Work ProcessGroup::all_to_all_async(const Tensor& output, const Tensor& input,
                                    std::string_view label) const {
  if (detail::tagged(input)) return all_to_all_async(output, own_values(input, *this), label);
  check(output.dtype() == input.dtype() && output.device() == input.device() &&
            output.numel() == input.numel() && input.numel() % size() == 0,
        "all_to_all: needs tensors of one dtype, device and size, which the {} ranks divide; got "
        "{} {} on {} and {} {} on {}",
        size(), output.dtype(), output.shape(), output.device(), input.dtype(), input.shape(),
        input.device());
  const Array& sent = readable("all_to_all", input);
  const Array& received = writable("all_to_all", output);
  check(apart(sent.bytes(), received.bytes()), "all_to_all: the tensors overlap");
  return communicator_->all_to_all(received, sent, label);
}

Tensor ProcessGroup::all_gather(const Tensor& rows) const {
  const Array own = kernels::contiguous(detail::held_array(own_values(rows, *this)));
  return as_rows_like(communicator_->gather_unequal(own, describe_rows("all_gather", rows)), rows);
}

std::vector<Tensor> ProcessGroup::all_to_all(const std::vector<Tensor>& parts) const {
  check(std::ssize(parts) == size(), "all_to_all: needs a part for each of the {} ranks, got {}",
        size(), parts.size());
  const std::string label = describe_rows("all_to_all", parts[0]);
  std::vector<Tensor> flat;
  std::vector<std::int64_t> counts;
  for (const Tensor& part : parts) {
    check(describe_rows("all_to_all", part) == label,
          "all_to_all: the parts may differ only in dimension 0, got {} {} and {} {}",
          parts[0].dtype(), parts[0].shape(), part.dtype(), part.shape());
    flat.push_back(own_values(part, *this).flatten());
    counts.push_back(part.numel());
  }
  std::vector<Tensor> received;
  for (const Array& part :
       communicator_->exchange_unequal(detail::held_array(cat(flat)), counts, label))
    received.push_back(as_rows_like(part, parts[0]));
  return received;
}

Work ProcessGroup::broadcast_async(const Tensor& tensor, int source, std::string_view label) const {
  check(source >= 0 && source < size(), "broadcast: there is no rank {} in a group of {}", source,
        size());
  return communicator_->broadcast((rank() == source ? readable : writable)("broadcast", tensor),
                                  source, label);
}

Work ProcessGroup::barrier_async(std::string_view label) const {
  return communicator_->barrier(label);
}

}  // namespace shardgrad::dist
