#pragma once

#include <cstdint>

struct CUstream_st;  // NOLINT(readability-identifier-naming): cudaStream_t points to it

/// The arguments of a scan, which computes y[t] = x[t] + rate * y[t - 1] along each row of a
/// contiguous matrix [rows, steps]. With `from_right` it starts at the end of each row.
template <class T>
struct Scan {
  const T* x;
  T* y;
  std::int64_t rows;
  std::int64_t steps;
  T rate;
  bool from_right;
};

/// Queues the scan's kernel on `stream`. Returns null, or an error message.
template <class T>
const char* scan_on_gpu(const Scan<T>& scan, CUstream_st* stream);
