#include <cmath>
#include <cstring>

#include "cuda_sim/nccl/communicator.h"

namespace cuda_sim::nccl {
namespace {

template <class Visitor>
auto with_type(ncclDataType_t type, const Visitor& visit) {
  switch (type) {
    case ncclInt8:
      return visit(std::int8_t{});
    case ncclUint8:
      return visit(std::uint8_t{});
    case ncclInt32:
      return visit(std::int32_t{});
    case ncclUint32:
      return visit(std::uint32_t{});
    case ncclInt64:
      return visit(std::int64_t{});
    case ncclUint64:
      return visit(std::uint64_t{});
    case ncclFloat16:
      return visit(__half{});
    case ncclBfloat16:
      return visit(__nv_bfloat16{});
    case ncclFloat32:
      return visit(float{});
    case ncclFloat64:
      return visit(double{});
    default:
      throw Violation(ncclInvalidArgument, "the data type is unknown or not simulated");
  }
}

/// Rounds to `T` at every step, as the ranks of a ring do. Integers wrap, and extremes skip NaN.
template <class T>
T combine(ncclRedOp_t reduction, T a, T b) {
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, Real>;
  if (reduction == ncclProd) return static_cast<T>(static_cast<Wide>(a) * static_cast<Wide>(b));
  if (reduction != ncclMax && reduction != ncclMin) {
    return static_cast<T>(static_cast<Wide>(a) + static_cast<Wide>(b));
  }
  return std::isnan(static_cast<Real>(a)) || (reduction == ncclMax ? b > a : b < a) ? b : a;
}

template <class T>
void reduce(const Meeting& meeting, std::size_t count, T* result) {
  const ncclRedOp_t reduction = meeting.calls[0]->reduction;
  const auto ranks = static_cast<int>(meeting.calls.size());
  // A floating average scales each input by a rounded 1/n; an integer one divides the sum.
  const bool scales = reduction == ncclAvg && !std::is_integral_v<T>;
  const auto share = static_cast<T>(1.0 / ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const T* input = static_cast<const T*>(meeting.calls[rank]->input);
    for (std::size_t i = 0; i < count; ++i) {
      const T value = scales ? combine(ncclProd, input[i], share) : input[i];
      result[i] = rank == 0 ? value : combine(reduction, result[i], value);
    }
  }
  if constexpr (std::is_integral_v<T>) {
    for (std::size_t i = 0; reduction == ncclAvg && i < count; ++i) result[i] /= ranks;
  }
}

}  // namespace

std::size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto zero) { return sizeof(zero); });
}

void exchange(const Meeting& meeting) {
  const Call& first = *meeting.calls[0];
  const std::size_t ranks = meeting.calls.size();
  const std::size_t part = first.count * size_of(first.type);
  if (part == 0) return;
  if (first.is_transfer()) {
    std::memmove(meeting.calls[1]->output, first.input, part);
    return;
  }

  // Every input is read before any output is written, since calls may be in place.
  const bool scatters = first.kind == Kind::reduce_scatter;
  const bool gathers = first.kind == Kind::all_gather;
  std::vector<std::byte> result(scatters || gathers ? part * ranks : part);
  if (gathers) {
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      std::memcpy(&result[rank * part], meeting.calls[rank]->input, part);
    }
  } else if (first.kind == Kind::broadcast) {
    std::memcpy(result.data(), meeting.calls[first.other]->input, part);
  } else {
    with_type(first.type, [&]<class T>(T) {
      reduce(meeting, result.size() / sizeof(T), reinterpret_cast<T*>(result.data()));
    });
  }
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    std::memcpy(meeting.calls[rank]->output, &result[scatters ? rank * part : 0],
                scatters ? part : result.size());
  }
}

}  // namespace cuda_sim::nccl
