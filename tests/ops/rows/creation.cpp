#include "ops/op_table.h"

namespace op_tests {
namespace {

std::vector<Row> rows() {
  // Random ops appear with what is certain about them; random_test.cpp has their statistics.
  return {
      {"tensor",
       {{{}, SAME(tensor({{1.5, 2.0}, {3.0, 4.0}}))},
        {{}, SAME(tensor({1, 2, 3}))},
        {{}, SAME(tensor({true, false}))},
        {{}, SAME(tensor(2.5))},
        {{matrix}, AS("tensor([0.1, 2], dtype=a.dtype)", tensor({0.1, 2}, like(a)))},
        {{}, FAILS("tensor: rows differ in shape: [2] and [1]", tensor({{1, 2}, {3}}))}}},
      {"from_data",
       {{{}, AS("tensor([[1, 2], [3, 4]]).int()", from_data(std::vector{1, 2, 3, 4}, {2, -1}))},
        {{}, AS("tensor([true, false])", from_data(std::vector{true, false}))},
        {{matrix},
         AS("tensor([0.1, 2], dtype=a.dtype)", from_data(std::vector{0.1, 2.0}, {2}, like(a)))},
        {{}, FAILS("from_data: shape [3] does not hold 2", from_data(std::vector{1, 2}, {3}))}}},
      {"empty",
       {{{matrix}, AS("zeros_like(a)", empty(a.shape(), like(a)).zero_())},
        {{}, FAILS("sizes cannot be negative: [2, -1]", empty({2, -1}))}}},
      {"full",
       {{{}, SAME(full({2}, 1.5))},
        {{}, SAME(full({2}, 7))},
        {{}, SAME(full({}, true))},
        {{matrix}, AS("full_like(a, 2.1)", full(a.shape(), 2.1, like(a)))},
        {{}, FAILS("full: 300 does not fit in uint8", full({2}, 300, {.dtype = uint8}))}}},
      {"zeros",
       {{{}, SAME(zeros({2}))}, {{matrix}, AS("zeros_like(a)", zeros(a.shape(), like(a)))}}},
      {"ones", {{{}, SAME(ones({2}))}, {{matrix}, AS("ones_like(a)", ones(a.shape(), like(a)))}}},
      {"full_like", {{{matrix}, SAME(full_like(a, 2.5))}}},
      {"zeros_like", {{{matrix}, SAME(zeros_like(a))}}},
      {"ones_like", {{{matrix}, SAME(ones_like(a))}}},
      {"arange",
       {{{}, SAME(arange(4))},
        {{}, SAME(arange(0))},
        {{}, SAME(arange(5, -2, -3))},
        {{}, SAME(arange(0, 1, 0.3))},
        {{matrix}, AS("arange(4, dtype=a.dtype)", arange(4, like(a)))},
        {{}, FAILS("arange: cannot go from 0 to 4 in steps of 0", arange(0, 4, 0))},
        {{}, FAILS("arange: cannot go from 1 to 0 in steps of 2", arange(1, 0, 2))}},
       {"bool"}},
      {"eye", {{{}, SAME(eye(0))}, {{matrix}, AS("eye(3, dtype=a.dtype)", eye(3, like(a)))}}},

      {"rand", {{{matrix}, AS("rand_like(a) * 0", rand(a.shape(), like(a)) * 0)}}},
      {"randn", {{{matrix}, AS("randn_like(a) * 0", randn(a.shape(), like(a)) * 0)}}},
      {"randint",
       {{{}, SAME(randint(-4, -3, {2}))},
        {{matrix}, AS("randint_like(a, 1, 2)", randint(1, 2, a.shape(), like(a)))},
        {{}, FAILS("randint: needs low < high", randint(3, 3, {2}))}}},
      {"multinomial",
       {{{Input{{2, 3}, {0, 2, 0, 0, 0, 1}}}, SAME(multinomial(a, 1))},
        {{Input{{2, 2}, {0, 5}}}, SAME(multinomial(a, 4, true))},
        {{edges({0, 0, 5})}, SAME(multinomial(a, 4, true))},
        {{edges({1, -1})}, FAILS("multinomial: weights must be finite", multinomial(a, 1))},
        {{edges({1, 0})}, FAILS("at least 2 positive weights", multinomial(a, 2))}},
       {"no rows"}},
      {"dropout",
       {{{matrix}, SAME(dropout(a, 0.5, false))},
        {{matrix}, SAME(dropout(a, 1.0, true))},
        {{matrix},
         FAILS("dropout: the probability must be between 0 and 1, got 1.5", dropout(a, 1.5))}},
       {"bool", "uint8", "int32", "int64"}},
  };
}

const Family family("creation", rows);

}  // namespace
}  // namespace op_tests
