#!/usr/bin/env bash
# The check of the reference must fail on a header that lacks comments, and name just what lacks one.
set -euo pipefail
reference=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/tools/reference.py
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

cat >sample.h <<'END'
namespace shardgrad {
/// Serves both overloads.
void described(int);
void described(float);
void bare_function();
using BareAlias = int;
struct BareStruct {};
/// A choice.
enum class Choice { bare_value };
/// A class.
class Whole {
 public:
  Whole();
  int bare_field;
 private:
  int hidden_;
};
namespace detail {
void internal();
}
}
END

if "$reference" sample.h --out . >/dev/null 2>complaints; then
  echo "a header without comments passed" >&2
  exit 1
fi
diff <(sed -n 's/.* shardgrad::\(.*\) has no comment/\1/p' complaints | LC_ALL=C sort) - <<'END'
BareAlias
BareStruct
Choice::bare_value
Whole::bare_field
bare_function
END
