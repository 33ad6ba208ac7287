// What the examples of docs/tuning.md take for granted, so that they compile.

#include <shardgrad/shardgrad.h>

namespace sg = shardgrad;

namespace tuning_page {

void adapt(const sg::training::Layout& layout, const sg::dist::ProcessGroup& world,
           sg::StateDict& adapters, sg::StateDict& merged) {
#include "tuning_1.inc"
#include "tuning_2.inc"
}

void orthogonalise(const sg::nn::Handle<sg::nn::Sequential>& model) {
#include "tuning_3.inc"
}

}  // namespace tuning_page
