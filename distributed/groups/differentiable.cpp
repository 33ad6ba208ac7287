#include "shardgrad/distributed/groups/differentiable.h"

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/split/tag.h"
#include "shardgrad/distributed/groups/communicator.h"

namespace shardgrad::dist {
namespace {

using autograd::Backward;
using autograd::Op;
using detail::check;
namespace split = detail::split;

/// Every collective here is a linear function, so its backward is another linear function, which is
/// applied to the gradient.
using Linear = std::function<Tensor(const Tensor&)>;

/// Whether the ranks' gradients are added up in backward.
enum class Gradients : std::uint8_t { kept, summed };

const std::vector<int>& members_of(const ProcessGroup& group) {
  return detail::Communicator::of(group)->members();
}

Tensor record(const char* name, const Tensor& x, const ProcessGroup& group, const Linear& forward,
              Linear backward, Gradients gradients) {
  const Tensor own = split::hand_over(x, members_of(group));
  Op op(name, {own});
  Tensor result = op.finish(forward(own), [=, backward = std::move(backward)](Backward& back) {
    back.add_grad(0, backward(gradients == Gradients::summed
                                  ? split::hand_over(back.grad(), members_of(group))
                                  : split::untagged(back.grad())));
  });
  split::note_collective(result,
                         gradients == Gradients::summed ? members_of(group) : std::vector<int>());
  if (!split::stays_split(x, members_of(group))) return result;
  const detail::Tag& tag = *split::of(x);
  if (result.size(tag.dim) != x.size(tag.dim)) split::refuse(name, x, "divide a dimension twice");
  return split::with_split(result.clone(), tag.group, tag.dim, tag.cut);
}

Tensor unchanged(const Tensor& x) { return x; }

Linear summed(const ProcessGroup& group) {
  return [=](const Tensor& x) {
    Tensor sum = x.clone();
    group.all_reduce(sum);
    return sum;
  };
}

Linear gathered(const ProcessGroup& group, std::int64_t dim) {
  return [=](const Tensor& x) {
    detail::wrap_dim("all_gather", dim, x.dim());
    Shape shape = x.shape();
    shape.insert(0, group.size());
    const Tensor all = empty(shape, {.dtype = x.dtype(), .device = x.device()});
    group.all_gather(all, x.contiguous());
    return cat(all.unbind(), dim);
  };
}

Linear scattered(const ProcessGroup& group, std::int64_t dim) {
  return [=](const Tensor& x) {
    const std::int64_t size = x.size(detail::wrap_dim("reduce_scatter", dim, x.dim()));
    check(size % group.size() == 0, "reduce_scatter: {} ranks do not divide dimension {} of {}",
          group.size(), dim, x.shape());
    const std::vector<Tensor> parts = x.chunk(group.size(), dim);
    Tensor own = empty(parts[0].shape(), {.dtype = x.dtype(), .device = x.device()});
    group.reduce_scatter(own, stack(parts));
    return own;
  };
}

// The fields of the header that is sent ahead of a tensor. The tensor's sizes come last.
enum Header : std::uint8_t { dtype_field, gradient_field, dims_field, first_size };
constexpr std::int64_t header_length = first_size + Shape::max_dims;

/// Sends a copy without waiting, since waiting would deadlock two ranks that send to each other. If
/// the send fails, the next send to that rank fails too.
void post(const Tensor& x, int destination, const ProcessGroup& group, const char* label) {
  static_cast<void>(group.send_async(x.clone(), destination, label));
}

Tensor fetch(const Shape& shape, TensorOptions options, int source, const ProcessGroup& group,
             const char* label) {
  Tensor x = empty(shape, options);
  group.recv_async(x, source, label).wait();
  return x;
}

}  // namespace

Tensor all_reduce(const Tensor& x, const ProcessGroup& group) {
  return record("all_reduce", x, group, summed(group), summed(group), Gradients::summed);
}

Tensor all_gather(const Tensor& x, const ProcessGroup& group, std::int64_t dim) {
  return record("all_gather", x, group, gathered(group, dim), scattered(group, dim),
                Gradients::summed);
}

Tensor reduce_scatter(const Tensor& x, const ProcessGroup& group, std::int64_t dim) {
  return record("reduce_scatter", x, group, scattered(group, dim), gathered(group, dim),
                Gradients::summed);
}

Tensor enter_parallel(const Tensor& x, const ProcessGroup& group) {
  return record("enter_parallel", is_split(x) ? x : split::untagged(x), group, unchanged,
                summed(group), Gradients::summed);
}

Tensor sum_parallel(const Tensor& x, const ProcessGroup& group) {
  return record("sum_parallel", x, group, summed(group), unchanged, Gradients::kept);
}

Tensor gather_parallel(const Tensor& x, const ProcessGroup& group, std::int64_t dim) {
  return record(
      "gather_parallel", x, group, gathered(group, dim),
      [=](const Tensor& grad) { return grad.chunk(group.size(), dim)[group.rank()]; },
      Gradients::kept);
}

Tensor send(const Tensor& x, int destination, const ProcessGroup& group) {
  if (detail::tagged(x)) return send(split::hand_over(x, members_of(group)), destination, group);
  Op op("send", {x});
  std::vector<std::int64_t> header{static_cast<std::int64_t>(x.dtype()), op.needs_grad(0) ? 1 : 0,
                                   x.dim()};
  header.insert(header.end(), x.shape().begin(), x.shape().end());
  header.resize(header_length);
  post(from_data(header), destination, group, "a tensor's shape");
  post(x, destination, group, "a tensor");
  return op.finish(
      zeros({}, {.device = x.device()}),
      [=, shape = x.shape(),
       options = TensorOptions{.dtype = x.dtype(), .device = x.device()}](Backward& back) {
        back.add_grad(0, fetch(shape, options, destination, group, "a gradient"));
      });
}

Tensor recv(int source, const ProcessGroup& group, Device device) {
  const std::vector<std::int64_t> header =
      fetch({header_length}, {.dtype = int64}, source, group, "a tensor's shape")
          .to_vector<std::int64_t>();
  const Shape shape(&header[first_size], &header[first_size] + header[dims_field]);
  // Backward runs only ops that lead to a leaf, so this op gets an empty leaf as its input.
  Op op("recv", {empty({0}, {.requires_grad = header[gradient_field] != 0})});
  check(op.needs_grad(0) || header[gradient_field] == 0,
        "recv: rank {} will wait for a gradient, but this rank records none", source);
  return op.finish(
      fetch(shape, {.dtype = static_cast<DType>(header[dtype_field]), .device = device}, source,
            group, "a tensor"),
      [=](Backward& back) { post(split::untagged(back.grad()), source, group, "a gradient"); });
}

}  // namespace shardgrad::dist
