// With -fsanitize=thread, GCC and Clang call these functions before every access to memory. They
// normally come from ThreadSanitizer's library, which the lesson does not link.

#include <cstddef>
#include <cstring>

#include "races.h"

namespace {

/// A wide access counts as one access to each float that it covers.
void note_range(const void* address, std::size_t size, bool is_write) {
  for (std::size_t offset = 0; offset < size; offset += sizeof(float))
    note_memory(static_cast<const char*>(address) + offset, is_write);
}

}  // namespace

extern "C" {

#define ACCESS_HOOKS(prefix, size)                                             \
  void prefix##read##size(void* address) { note_range(address, size, false); } \
  void prefix##write##size(void* address) { note_range(address, size, true); }
ACCESS_HOOKS(__tsan_, 1)
ACCESS_HOOKS(__tsan_, 2)
ACCESS_HOOKS(__tsan_, 4)
ACCESS_HOOKS(__tsan_, 8)
ACCESS_HOOKS(__tsan_, 16)
ACCESS_HOOKS(__tsan_unaligned_, 2)
ACCESS_HOOKS(__tsan_unaligned_, 4)
ACCESS_HOOKS(__tsan_unaligned_, 8)
ACCESS_HOOKS(__tsan_unaligned_, 16)

void __tsan_read_range(void* address, long size) { note_range(address, size, false); }
void __tsan_write_range(void* address, long size) { note_range(address, size, true); }

// Clang calls these three instead of the C library's.
void* __tsan_memset(void* to, int byte, std::size_t size) {
  note_range(to, size, true);
  return std::memset(to, byte, size);
}
void* __tsan_memmove(void* to, const void* from, std::size_t size) {
  note_range(from, size, false);
  note_range(to, size, true);
  return std::memmove(to, from, size);
}
void* __tsan_memcpy(void* to, const void* from, std::size_t size) {
  return __tsan_memmove(to, from, size);
}

void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit(void* /*unused*/) {}
void __tsan_vptr_read(void* /*address*/) {}
void __tsan_vptr_update(void* /*address*/, void* /*value*/) {}

}  // extern "C"
