#pragma once

#include <filesystem>
#include <string>

#include "training/require.h"

namespace samples {

/// An IDX file of unsigned bytes, gzipped or not.
sg::Tensor read_idx(const std::filesystem::path& path);

/// The "train" or "t10k" part of a folder laid out like MNIST: rows of pixels from 0 to 1, and
/// labels.
sg::dist::Dataset read_mnist(const std::filesystem::path& folder, const std::string& part,
                             std::int64_t pixels, std::int64_t classes);

}  // namespace samples
