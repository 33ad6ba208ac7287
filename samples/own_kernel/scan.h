#pragma once

#include <cstdint>

struct CUstream_st;  // NOLINT(readability-identifier-naming): cudaStream_t points to it

/// The recurrence over the rows of a contiguous matrix, from the left or from the right.
template <class T>
struct Scan {
  const T* x;
  T* y;
  std::int64_t rows;
  std::int64_t steps;
  T rate;
  bool from_right;
};

/// Queues it on a GPU. Returns null, or what went wrong.
template <class T>
const char* scan_on_gpu(const Scan<T>& scan, CUstream_st* stream);
