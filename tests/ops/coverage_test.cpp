#include <regex>
#include <set>
#include <sstream>

#include "ops/op_table.h"
#include "support/checks.h"

namespace {

const std::filesystem::path autograd = std::filesystem::path(SHARDGRAD_SOURCE_DIR) / "autograd";

/// The first group of `declaration` in each line of a header that begins with it.
void collect(const std::filesystem::path& header, const std::regex& declaration,
             std::set<std::string>& names) {
  std::istringstream lines(support::read_file(header));
  std::smatch match;
  for (std::string line; std::getline(lines, line);) {
    if (std::regex_search(line, match, declaration, std::regex_constants::match_continuous))
      names.insert(match[1]);
  }
}

std::set<std::string> declared_ops() {
  std::set<std::string> names;
  const std::regex function(R"((?:inline )?[\w:<>]+ (\w+)\()");
  for (const auto& file : std::filesystem::directory_iterator(autograd / "ops")) {
    if (file.path().extension() == ".h" && file.path().stem() != "support")
      collect(file.path(), function, names);
  }
  collect(autograd / "tensor.h",
          std::regex(R"(  (?:Tensor|const Tensor&|std::vector<Tensor>) (\w+)\()"), names);
  for (const char* other : {"from_bytes", "manual_seed", "requires_grad_", "grad", "local",
                            "full_tensor", "last_attention_choice"}) {
    names.erase(other);
  }
  return names;
}

TEST(OpTable, HasOneRowForEachDeclaredOp) {
  std::set<std::string> without_row = declared_ops();
  for (const op_tests::Row& row : op_tests::op_table())
    EXPECT_EQ(without_row.erase(row.name), 1) << row.name << " is not an op, or has two rows";
  EXPECT_THAT(without_row, testing::IsEmpty()) << "add a row in tests/ops/rows";
}

TEST(OpTable, ComparesEveryOpWithPyTorch) {
  for (const op_tests::Row& row : op_tests::op_table()) {
    EXPECT_TRUE(std::ranges::any_of(row.cases, [](const op_tests::Case& test) {
      return !test.expression.pytorch.empty();
    })) << row.name;
  }
}

}  // namespace
