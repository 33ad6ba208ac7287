#include "shardgrad/core/dtype.h"

#include <array>
#include <ostream>

namespace shardgrad {

std::string to_string(DType dtype) {
  constexpr std::array names{"bool",    "uint8",    "int32",   "int64",
                             "float16", "bfloat16", "float32", "float64"};
  return names.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << to_string(dtype); }

}  // namespace shardgrad
