#include "shardgrad/kernels/cpu/one_query_attention.h"

#include <algorithm>

#include "shardgrad/kernels/cpu/head.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

// Generating a token has one query. A tile of queries would be nearly empty, and copying the keys
// would cost as much as using them, so this kernel reads the keys in place.
namespace shardgrad::kernels::cpu {
namespace {

/// Calls `body(position, its features as Ts)` on one head.
template <class T>
void for_each_position(const Array& array, std::int64_t batch, std::int64_t head, T* buffer,
                       const auto& body) {
  const Strand start = Head(array, batch, head).start;
  vectorised<T>([=, count = array.size(2), stride = array.stride(2), n = array.size(3)](auto) {
    const T* direct = start.direct_or<T>(nullptr);
    for (std::int64_t i = 0; i < count; ++i)
      body(i, direct != nullptr ? direct + i * stride : load(start + i * stride, n, buffer));
  });
}

template <class T>
void attend_heads(const AttentionProblem& problem, std::int64_t begin, std::int64_t end) {
  const std::int64_t heads = problem.query.size(1);
  const std::int64_t keys = problem.key.size(2);
  const std::int64_t depth = problem.key.size(3);
  const std::int64_t width = problem.value.size(3);
  const auto scale = static_cast<T>(problem.scale);
  const Buffer<T> memory = make_buffer<T>(depth + width + std::max(depth, width) + keys);
  T* query = memory.get();
  T* out = query + depth;
  T* row = out + width;
  T* scores = row + std::max(depth, width);

  for (std::int64_t task = begin; task < end; ++task) {
    const std::int64_t batch = task / heads;
    const std::int64_t head = task % heads;
    const std::int64_t key_head = head / (heads / problem.key.size(1));
    Head(problem.query, batch, head).read(0, 1, query);
    for_each_position(problem.key, batch, key_head, row, [=](std::int64_t i, const T* key) {
      T product = 0;
#pragma omp simd reduction(+ : product)
      for (std::int64_t j = 0; j < depth; ++j) product += query[j] * key[j];
      scores[i] = product * scale;
    });

    const T peak = std::max(simd_max(keys, scores), std::numeric_limits<T>::lowest());
    const T sum =
        simd_sum<T>(keys, [=](auto i) { return scores[i] = math::exp(scores[i] - peak); });
    const T inverse = sum == 0 ? 0 : 1 / sum;
    std::fill_n(out, width, 0);
    for_each_position(problem.value, batch, key_head, row, [=](std::int64_t i, const T* value) {
      const T probability = scores[i] * inverse;
#pragma omp simd
      for (std::int64_t j = 0; j < width; ++j) out[j] += probability * value[j];
    });
    Head(problem.out, batch, head).write(0, 1, out);
    problem.stats.data<T>()[2 * task] = peak;
    problem.stats.data<T>()[2 * task + 1] = inverse;
  }
}

}  // namespace

void attend_with_one_query(const AttentionProblem& problem) {
  with_real(problem.stats.dtype(), [&]<class T>() {
    parallel_for(
        problem.query.size(0) * problem.query.size(1),
        problem.key.size(2) * problem.key.size(3) / 4,
        [&](std::int64_t begin, std::int64_t end) { attend_heads<T>(problem, begin, end); });
  });
}

}  // namespace shardgrad::kernels::cpu
