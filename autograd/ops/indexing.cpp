#include "shardgrad/autograd/ops/indexing.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;
using autograd::Backward;

namespace {

/// The sizes before `dim`, at it, and after it.
Shape around(const Shape& shape, std::int64_t dim) {
  if (shape.empty()) return {1, 1, 1};
  return {Shape(shape.begin(), shape.begin() + dim).numel(), shape[dim],
          Shape(shape.begin() + dim + 1, shape.end()).numel()};
}

Array grouped(const Array& array, std::int64_t dim) {
  return kernels::contiguous(array).view(around(array.shape(), dim));
}

/// Picks elements along `dim` into a result of `shape`. `index` is grouped around that dimension.
Tensor pick(const char* name, const Tensor& x, std::int64_t dim, const Tensor& chosen,
            const Array& index, const Shape& shape) {
  PureOp op(name, {x, chosen});
  op.save({wrap(index)});
  const Array out(shape, x.dtype(), x.device());
  kernels::launch(x.device(),
                  kernels::Gather{name, grouped(array_of(x), dim), index, out.view(index.shape())});
  return op.finish(wrap(out), [name, dim](Backward& back) {
    const Array& index = array_of(back.saved(0));
    const Array sink = zeroed_grad_sink(back, 0);
    // In 16 bits, the gradient of a frequent token would stop growing after a few hundred terms.
    const Array sums = kernels::cast(sink, compute_type(sink.dtype()));
    kernels::launch(
        index.device(),
        kernels::ScatterAdd{name, kernels::contiguous(array_of(back.grad())).view(index.shape()),
                            index, grouped(sums, dim)});
    if (sums.dtype() != sink.dtype()) kernels::copy(sums, sink);
  });
}

/// Picks whole slices: the index is the same for all that lies before and after `dim`.
Tensor pick_slices(const char* name, const Tensor& x, std::int64_t dim, const Tensor& index,
                   const Shape& shape) {
  Shape picked = around(x.shape(), dim);
  picked[1] = index.numel();
  return pick(name, x, dim, index,
              kernels::reshape(index_array(name, index), {index.numel(), 1}).expand(picked), shape);
}

/// The corner of `x` that `index` covers in every dimension but `except`.
Tensor covered(const char* op, Tensor x, const Tensor& index, std::int64_t except) {
  const Shape whole = x.shape();
  check(x.dim() == index.dim(), "{}: the index must have as many dimensions as {}, got {}", op,
        whole, index.shape());
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (dim == except || index.size(dim) == whole[dim]) continue;
    check(index.size(dim) < whole[dim], "{}: index shape {} exceeds {} in dimension {}", op,
          index.shape(), whole, dim);
    x = x.slice(dim, 0, index.size(dim));
  }
  return x;
}

Tensor cat_of_parts(std::vector<Tensor> tensors, std::int64_t dim) {
  const Tag* first = split::of(tensors[0]);
  const auto joins = [&](const Tensor& x) {
    return first != nullptr && split::is_along(x, dim) && split::of(x)->group == first->group &&
           split::of(x)->kind == first->kind;
  };
  if (std::ranges::all_of(tensors, joins)) {
    Tag tag{.group = first->group, .dim = dim, .kind = first->kind};
    std::vector<Cut> cuts;
    for (Tensor& x : tensors) {
      cuts.push_back(split::of(x)->cut);
      x = split::untagged(x);
    }
    tag.cut = Cut::joined(cuts);
    return tag.of_positions() ? split::with_positions(cat(tensors, dim), tag)
                              : split::with_split(cat(tensors, dim), tag.group, dim, tag.cut);
  }
  std::vector<split::Input> inputs;
  inputs.reserve(tensors.size());
  for (const Tensor& x : tensors)
    inputs.push_back({x, split::kept_except(x, dim, dim + 1, split::mixed)});
  return split::apply("cat", inputs, split::Terms::added,
                      [&](const std::vector<Tensor>& own) { return cat(own, dim); });
}

/// How often `index` lists each of `count` places, if it is 0, 0, 1, 1 and so on; otherwise 0.
std::int64_t repetitions(const Tensor& index, std::int64_t count) {
  if (count == 0 || index.numel() % count != 0) return 0;
  const std::vector<std::int64_t> places = index.to_vector<std::int64_t>();
  const std::int64_t times = index.numel() / count;
  for (std::int64_t i = 0; i < index.numel(); ++i) {
    if (places[i] != i / times) return 0;
  }
  return times;
}

Tensor select_from_parts(const Tensor& x, std::int64_t dim, const Tensor& index) {
  // Grouped-query attention repeats its key heads with the index 0, 0, 1, 1 and so on. Such an
  // index means the same whether it counts all heads or this rank's, so the split can stay.
  if (const Tag* tag = split::of(x);
      split::is_along(x, dim) && tag->cut.is_even(tag->group->size())) {
    std::int64_t times = repetitions(index, tag->cut.size());
    // An index that lists each of a part's places just once is ambiguous: it could also mean the
    // first places of the whole.
    if (times == 0 && index.numel() > x.size(dim)) times = repetitions(index, x.size(dim));
    if (times > 0) {
      Shape copies = x.shape();
      copies.insert(dim + 1, times);
      return x.unsqueeze(dim + 1).expand(copies).clone().flatten(dim, dim + 1);
    }
  }
  const split::Local own("index_select",
                         {{x, split::kept_except(x, dim, dim + 1, split::indexed)}});
  return own.result(index_select(own[0], dim, split::untagged(index)));
}

/// For `gather` and `scatter_add`, whose first tensor has the positions that the index names.
split::Local parts_around(const char* op, const std::vector<Tensor>& tensors, std::int64_t dim) {
  const Shape first = split::whole_shape(tensors[0]);
  Shape fates = split::kept(tensors[0]);
  for (const Tensor& x : tensors) {
    check(x.dim() == first.size(), "{}: the index must have as many dimensions as {}, got {}", op,
          first, x.shape());
    for (std::int64_t d = 0; d < x.dim(); ++d) {
      if (d == dim || split::whole_shape(x)[d] != first[d]) fates[d] = split::mixed;
    }
  }
  std::vector<split::Input> inputs;
  inputs.reserve(tensors.size());
  for (const Tensor& x : tensors) inputs.push_back({x, fates});
  if (!fates.empty()) inputs[0].fates[dim] = split::indexed;
  return {op, inputs};
}

Tensor scatter_add_for(const char* name, const Tensor& x, std::int64_t dim, const Tensor& index,
                       const Tensor& source) {
  dim = wrap_dim_of(name, dim, x);
  check(x.dtype() == source.dtype(), "{}: dtypes differ: {} and {}", name, x.dtype(),
        source.dtype());
  if (tagged(x, index, source)) {
    const split::Local own = parts_around(name, {x, index, source}, dim);
    return own.result(scatter_add_for(name, own[0], dim, own[1], own[2]));
  }
  const Tensor terms = covered(name, source, index, -1);
  PureOp op(name, {x, terms, index});
  op.save({index});
  const Tensor out = x.to(compute_type(x.dtype())).clone();
  const Array corner = array_of(covered(name, out, index, dim));
  const Array sums = grouped(corner, dim);
  kernels::launch(x.device(), kernels::ScatterAdd{name, grouped(array_of(terms), dim),
                                                  grouped(index_array(name, index), dim), sums});
  if (!corner.is_contiguous()) kernels::copy(sums.view(corner.shape()), corner);
  return op.finish(out.to(x.dtype()), [dim](Backward& back) {
    back.add_grad(0, back.grad());
    if (back.needs_grad(1)) back.add_grad(1, gather(back.grad(), dim, back.saved(0)));
  });
}

/// For each index, whether an equal one follows it along `dim`. A stable sort makes equal indices
/// neighbours, and keeps their order.
Tensor is_repeated_later(const Tensor& index, std::int64_t dim) {
  Tensor none = zeros(index.shape(), {.dtype = boolean, .device = index.device()});
  if (index.dim() == 0 || index.numel() == 0) return none;
  const auto [sorted, order] = sort(index, dim);
  return scatter_add(none, dim, order.slice(dim, 0, -1),
                     sorted.slice(dim, 0, -1) == sorted.slice(dim, 1));
}

}  // namespace

Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim) {
  check(!tensors.empty(), "cat: needs at least one tensor");
  dim = wrap_dim("cat", dim, tensors[0].dim());
  if (std::ranges::any_of(tensors, tagged<Tensor>)) return cat_of_parts(tensors, dim);
  Shape shape = tensors[0].shape();
  DType dtype = tensors[0].dtype();
  std::vector<std::int64_t> sizes;
  std::int64_t total = 0;
  for (const Tensor& part : tensors) {
    if (part.dim() == shape.size()) shape[dim] = part.size(dim);
    check(part.shape() == shape, "cat: shapes may differ only in dimension {}: {} and {}", dim,
          tensors[0].shape(), part.shape());
    dtype = promote_types(dtype, part.dtype());
    total += sizes.emplace_back(shape[dim]);
  }
  shape[dim] = total;

  PureOp op("cat", tensors);
  Tensor out = wrap(Array(shape, dtype, tensors[0].device()));
  auto source = tensors.begin();
  for (const Tensor& target : out.split_with_sizes(sizes, dim))
    kernels::copy(array_of(*source++), array_of(target));
  return maybe_per_sample(op.finish(std::move(out), [=](Backward& back) {
    std::size_t input = 0;
    for (const Tensor& part : back.grad().split_with_sizes(sizes, dim))
      back.add_grad(input++, part);
  }));
}

Tensor stack(const std::vector<Tensor>& tensors, std::int64_t dim) {
  check(!tensors.empty(), "stack: needs at least one tensor");
  dim = wrap_dim("stack", dim, tensors[0].dim() + 1);
  std::vector<Tensor> slices;
  for (const Tensor& part : tensors) {
    check(part.shape() == tensors[0].shape() ||
              split::whole_shape(part) == split::whole_shape(tensors[0]),
          "stack: shapes differ: {} and {}", tensors[0].shape(), part.shape());
    slices.push_back(part.unsqueeze(dim));
  }
  return cat(slices, dim);
}

Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index) {
  dim = wrap_dim_of("index_select", dim, x);
  check(index.dim() <= 1, "index_select: the index must have one dimension, got {}", index.shape());
  if (tagged(x, index)) return select_from_parts(x, dim, make_whole(index));
  check(x.dim() > 0 || index.numel() == 1, "index_select: a scalar takes one index, got {}",
        index.numel());
  Shape shape = x.shape();
  if (x.dim() > 0) shape[dim] = index.numel();
  return pick_slices("index_select", x, dim, index, shape);
}

Tensor embedding(const Tensor& indices, const Tensor& weight) {
  check(weight.dim() == 2, "embedding: the weight must be a matrix, got {}", weight.shape());
  if (split::is_vocabulary(weight, 0) && !split::in_context(indices))
    return split::look_up(indices, weight);
  if (tagged(indices, weight)) {
    Shape places = split::kept(indices);
    for (std::int64_t dim = 0; dim < indices.dim(); ++dim) --places[dim];
    const split::Local own("embedding", {{weight, {split::mixed, -1}}, {indices, places}});
    return own.result(embedding(own[1], own[0]));
  }
  Shape shape = indices.shape();
  shape.push_back(weight.size(1));
  return pick_slices("embedding", weight, 0, indices, shape);
}

Tensor detail::gather_for(const char* op, const Tensor& x, std::int64_t dim, const Tensor& index) {
  dim = wrap_dim_of(op, dim, x);
  if (tagged(x, index)) {
    const split::Local own = parts_around(op, {x, index}, dim);
    return own.result(gather_for(op, own[0], dim, own[1]));
  }
  return pick(op, covered(op, x, index, dim), dim, index, grouped(index_array(op, index), dim),
              index.shape());
}

Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index) {
  return gather_for("gather", x, dim, index);
}

Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source) {
  return scatter_add_for("scatter_add", x, dim, index, source);
}

Tensor ops::scatter(const Tensor& x, std::int64_t dim, const Tensor& index, const Operand& source) {
  constexpr const char* name = "scatter";
  dim = wrap_dim_of(name, dim, x);
  if (tagged(x, index, source.tensor())) {
    const split::Local own =
        parts_around(name, {x, index, source.scalar() ? index : source.tensor()}, dim);
    return own.result(scatter(own[0], dim, own[1], source.scalar() ? source : own[2]));
  }
  const Tensor counts = zeros(x.shape(), {.dtype = int32, .device = x.device()});
  const Tensor once = ones(index.shape(), {.dtype = int32, .device = x.device()});
  const Tensor is_written = scatter_add_for(name, counts, dim, index, once) > 0;
  if (source.scalar()) {
    check_fits(name, *source.scalar(), x.dtype());
    return masked_fill(x, is_written, *source.scalar());
  }
  const Tensor values =
      masked_fill(covered(name, source.tensor(), index, -1), is_repeated_later(index, dim), 0);
  return scatter_add_for(name, masked_fill(x, is_written, 0), dim, index, values);
}

Tensor ops::one_hot(const Tensor& indices, std::int64_t num_classes) {
  constexpr const char* name = "one_hot";
  if (tagged(indices)) return one_hot(split::untagged(make_whole(indices)), num_classes);
  const Tensor places = wrap(index_array(name, indices)).unsqueeze(-1);
  check(num_classes > 0 || (num_classes == -1 && indices.numel() > 0),
        "one_hot: needs a positive number of classes, or indices to tell it from; got {} and {}",
        num_classes, indices.shape());
  Shape shape = places.shape();
  shape[-1] = num_classes > 0 ? num_classes
                              : std::max<std::int64_t>(max(places).item<std::int64_t>(), 0) + 1;
  return scatter_add_for(name, zeros(shape, {.dtype = int64, .device = indices.device()}), -1,
                         places, ones_like(places));
}

Tensor ops::nonzero(const Tensor& x) {
  const Tensor flags = make_whole(x != 0);
  const std::vector<std::uint8_t> is_set = flags.to_vector<std::uint8_t>();
  const Shape& shape = flags.shape();
  const Shape strides = contiguous_strides(shape);
  std::vector<std::int64_t> rows;
  for (std::int64_t i = 0; i < std::ssize(is_set); ++i) {
    for (std::int64_t dim = 0; is_set[i] != 0 && dim < shape.size(); ++dim)
      rows.push_back(i / strides[dim] % shape[dim]);
  }
  return from_data(rows, {std::ranges::count(is_set, 1), shape.size()}, {.device = x.device()});
}

}  // namespace shardgrad
