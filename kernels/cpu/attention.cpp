#include "shardgrad/kernels/cpu/attention_tiles.h"
#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/one_query_attention.h"
#include "shardgrad/kernels/cpu/parallel.h"

// Divides attention among the CPU's threads. The algorithm itself is in attention_tiles.h, so read
// that first. Here a task is one head of keys of one sample, with all the queries that use it.
// attention_parts.h cuts a task into parts when there are too few tasks for the threads.
namespace shardgrad::kernels::cpu {
namespace {

using attention::Tiles;

/// Calls `body.template operator()<T, Pairs>()`. T is the compute type, and `Pairs` says whether
/// the products use the CPU's bfloat16 instructions.
void with_products_for(const AttentionProblem& problem, const auto& body) {
  if (problem.query.dtype() == bfloat16 && has_bf16_instructions() &&
      (problem.key.size(3) | problem.value.size(3)) % 32 == 0)
    return body.template operator()<float, true>();
  with_real(problem.stats.dtype(), [&]<class T>() { body.template operator()<T, false>(); });
}

/// Calls `body(tiles, task, first, end)` in parallel, to compute parts [first, end) of a task. One
/// call gets all of a task's parts if that keeps the threads busy, and otherwise a single part.
template <class T, bool Pairs>
void for_each_key_head(const AttentionProblem& problem, const AttentionParts& parts,
                       bool for_backward, const auto& body) {
  const std::int64_t pieces = parts.are_spread(available_threads()) ? parts.count : 1;
  const std::int64_t each = parts.count / pieces;
  parallel_for(parts.key_heads * pieces, problem.query.size(2) * problem.key.size(2) * 8,
               [&](std::int64_t begin, std::int64_t end) {
                 Tiles<T, Pairs> tiles(problem, for_backward);
                 for (std::int64_t i = begin; i < end; ++i) {
                   if (i == begin || i % pieces == 0) tiles.start(i / pieces);
                   body(tiles, i / pieces, i % pieces * each, (i % pieces + 1) * each);
                 }
               });
}

/// Every part of a task contributes to the gradients of the same keys and values. The contributions
/// are added in the order of the parts, so the bits do not depend on the number of threads.
template <class T, bool Pairs>
void attend_backward(const AttentionBackward& kernel) {
  const AttentionProblem& problem = kernel.problem;
  const AttentionParts parts(problem.query.shape(), problem.key.shape());
  const std::int64_t key_heads = problem.key.size(1);
  const std::int64_t keys = problem.key.size(2);
  const std::int64_t size = keys * (problem.key.size(3) + problem.value.size(3));
  const auto add = [size](T* total, const T* terms) {
    simd_for<T>(size, [=](auto i) { total[i] += terms[i]; });
  };
  const auto write = [&](std::int64_t task, const T* total) {
    Head(kernel.key_grad, task / key_heads, task % key_heads).write(0, keys, total);
    Head(kernel.value_grad, task / key_heads, task % key_heads)
        .write(0, keys, total + keys * problem.key.size(3));
  };
  // If one thread computes all parts of a task, it adds each part to the total as it goes.
  if (!parts.are_spread(available_threads())) {
    return for_each_key_head<T, Pairs>(
        problem, parts, true,
        [&](auto& tiles, std::int64_t task, auto /*first*/, std::int64_t end) {
          const Buffer<T> total = make_buffer<T>(std::min<std::int64_t>(end, 2) * size);
          for (std::int64_t part = 0; part < end; ++part) {
            tiles.backward(kernel, parts, part, total.get() + (part > 0 ? size : 0));
            if (part > 0) add(total.get(), total.get() + size);
          }
          write(task, total.get());
        });
  }
  // Otherwise every part writes to its own memory, and a second loop adds the parts up.
  const Array all({parts.key_heads * parts.count * size}, dtype_of<T>, problem.key.device());
  const auto terms = [&](std::int64_t task, std::int64_t part) {
    return all.data<T>() + (task * parts.count + part) * size;
  };
  for_each_key_head<T, Pairs>(problem, parts, true,
                              [&](auto& tiles, std::int64_t task, std::int64_t part, auto /*end*/) {
                                tiles.backward(kernel, parts, part, terms(task, part));
                              });
  for_each_task(parts.key_heads, [&](std::int64_t task) {
    for (std::int64_t part = 1; part < parts.count; ++part) add(terms(task, 0), terms(task, part));
    write(task, terms(task, 0));
  });
}

}  // namespace

void run(const Attention& kernel) {
  const AttentionProblem& problem = kernel.problem;
  if (problem.query.size(2) == 1 && !problem.causal && !problem.mask.defined() &&
      problem.dropout == 0)
    return attend_with_one_query(problem);
  const AttentionParts parts(problem.query.shape(), problem.key.shape());
  with_products_for(problem, [&]<class T, bool Pairs>() {
    for_each_key_head<T, Pairs>(
        problem, parts, false,
        [&](auto& tiles, auto /*task*/, std::int64_t first, std::int64_t end) {
          for (std::int64_t part = first; part < end; ++part) tiles.forward(parts, part);
        });
  });
}

void run(const AttentionBackward& kernel) {
  with_products_for(kernel.problem,
                    [&]<class T, bool Pairs>() { attend_backward<T, Pairs>(kernel); });
}

}  // namespace shardgrad::kernels::cpu
