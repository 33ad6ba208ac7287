#pragma once

#include <string>
#include <vector>

// What the text fields of a Layout may hold.
namespace shardgrad::detail::choices {

inline const std::vector<std::string> strategy{"single", "dp",   "ddp", "zero1",
                                               "zero2",  "fsdp", "hsdp"};
inline const std::vector<std::string> schedule{"1f1b", "gpipe"};
inline const std::vector<std::string> precision{"fp32", "bf16", "fp16"};
inline const std::vector<std::string> device{"cpu", "cuda"};
inline const std::vector<std::string> backend{"threads", "mpi",      "gloo",
                                              "nccl",    "mpi+nccl", "gloo+nccl"};

}  // namespace shardgrad::detail::choices
