#include "hugging_face/draft.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace samples::hugging_face {

namespace fs = std::filesystem;

void prepare_folder(const fs::path& folder, double bytes) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create {}: {}", folder.string(), error.message());
  const bool writable = access(folder.c_str(), W_OK | X_OK) == 0;
  require(writable, "cannot write to {}: {}", folder.string(), std::strerror(errno));
  const auto room = static_cast<double>(fs::space(folder).available);
  require(bytes <= room, "cannot export to {}: the model takes {:.1f} MB, and {:.1f} MB are free",
          folder.string(), bytes / 1e6, room / 1e6);
}

static void write_and_move_in(const fs::path& staging, const Draft& draft,
                              const std::function<sg::Tensor(const std::string&)>& gather) {
  fs::remove_all(staging);  // a run that was killed may have left one
  prepare_folder(staging);
  std::map<std::string, sg::SafetensorsType> types;
  for (const auto& [name, tensor] : draft.tensors) types[name] = {tensor.shape, draft.dtype};
  const auto converted = [&](const std::string& name) {
    sg::Tensor values = gather(name).to(draft.dtype);
    require(draft.dtype != sg::float16 || all(isfinite(values)).item<bool>(),
            "{} has values that are too large for fp16; export it as bf16 or fp32", name);
    return values;
  };
  sg::stream_safetensors(staging / draft.tensor_file, types, converted, {{"format", "pt"}});
  draft.write_others(staging);

  const fs::path folder = staging.parent_path();
  for (const std::string& name : draft.outdated) {
    if (!exists(staging / name)) fs::remove(folder / name);
  }
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(staging), {}))
    fs::rename(file, folder / file.filename());
}

void publish(const fs::path& folder, const Draft& draft, const sg::dist::ProcessGroup& world) {
  auto next = draft.tensors.begin();  // the file's writer asks for the tensors in this order
  std::exception_ptr failure;
  if (world.rank() == 0) {
    const fs::path staging = folder / ".export.partial";
    try {
      write_and_move_in(staging, draft,
                        [&](const std::string& /*name*/) { return (next++)->second.gather(); });
    } catch (...) {
      failure = std::current_exception();
    }
    std::error_code ignored;
    fs::remove_all(staging, ignored);
  }
  // The other ranks take part in every gather here. After a failure, rank 0 joins the gathers that
  // it has not done yet, or the others would wait for it.
  for (; next != draft.tensors.end(); ++next) next->second.gather();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace samples::hugging_face
