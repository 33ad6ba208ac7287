// Whatever the bytes, a parser returns or throws an sg::Error. PARSER names the one to build.

#include <sys/mman.h>
#include <unistd.h>

#include "images/idx.h"
#include "shardgrad/distributed/state/manifest.h"
#include "shardgrad/distributed/transport/rendezvous.h"

namespace parsers {

std::string as_file(std::string_view bytes) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, 0) != 0 ||
      pwrite(descriptor, bytes.data(), bytes.size(), 0) != std::ssize(bytes))
    std::abort();
  return "/proc/self/fd/" + std::to_string(descriptor);
}

void safetensors(std::string_view bytes) { sg::load_safetensors(as_file(bytes)); }

void manifest(std::string_view bytes) { sg::detail::Manifest::parse(bytes, "input"); }

void idx(std::string_view bytes) { samples::read_idx(as_file(bytes)); }

void rendezvous(std::string_view bytes) {
  const auto fields = sg::detail::decode_message(bytes);
  if (fields && !bytes.starts_with(sg::detail::encode_message(*fields))) std::abort();
}

}  // namespace parsers

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    parsers::PARSER({data, size});
  } catch (const sg::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
