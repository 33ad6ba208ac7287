#include "shardgrad/autograd/split/parts.h"

namespace shardgrad::detail::split {
namespace {

/// Room for every rank's part. A collective needs equal sizes, so all are as long as the longest.
Array room_for_parts(const Array& like, const Tag& tag) {
  Shape shape = like.shape();
  shape[tag.dim] = tag.cut.largest_part(tag.group->size());
  shape.insert(0, tag.group->size());
  return {shape, like.dtype(), like.device()};
}

Array part_in(const Array& parts, int rank, const Tag& tag) {
  return parts.select(0, rank).narrow(tag.dim, 0, tag.cut.size_on(rank));
}

/// Calls `body(piece of the whole, the same piece among the parts)`. The repeats of the cut get a
/// dimension of their own, so that one call serves them all.
void for_each_piece(const Array& whole, const Array& parts, const Tag& tag, const auto& body) {
  if (whole.numel() == 0) return;
  const auto in_repeats = [&](const Array& array) {
    Shape shape = array.shape();
    shape[tag.dim] /= tag.cut.repeats();
    shape.insert(tag.dim, tag.cut.repeats());
    return array.view(shape);
  };
  for (const auto& [rank, first, own_first, length] : tag.cut.repeated(1).stretches()) {
    body(in_repeats(whole).narrow(tag.dim + 1, first, length),
         in_repeats(part_in(parts, rank, tag)).narrow(tag.dim + 1, own_first, length));
  }
}

}  // namespace

Array gather_parts(const Array& part, const Tag& tag) {
  const int rank = tag.group->rank();
  const Array parts = room_for_parts(part, tag);
  kernels::copy(part, part_in(parts, rank, tag));
  tag.group->gather_from_ranks(parts, parts.select(0, rank));

  Shape shape = part.shape();
  shape[tag.dim] = tag.cut.size();
  Array whole(shape, part.dtype(), part.device());
  for_each_piece(whole, parts, tag,
                 [](const Array& to, const Array& from) { kernels::copy(from, to); });
  return whole;
}

void sum_parts(const Array& whole, const Tag& tag, const kernels::Sink& own) {
  const int rank = tag.group->rank();
  const Array parts = room_for_parts(whole, tag);
  for_each_piece(whole, parts, tag, kernels::copy);
  tag.group->sum_parts_over_ranks(parts.select(0, rank), parts);
  kernels::write(part_in(parts, rank, tag), own);
}

}  // namespace shardgrad::detail::split
