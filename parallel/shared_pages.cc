#include "parallel/shared_pages.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <random>

#include "base/descriptor.h"

namespace volley {

SharedPages SharedPages::make(size_t bytes) {
  std::random_device random;
  const std::string name = fmt::format("/volley-{:08x}{:08x}", random(), random());
  const Descriptor file(shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR));
  SharedPages pages;
  if (file.get() < 0) return pages;
  pages.name_ = {new std::string(name),
                 [](const std::string* own) { shm_unlink(std::unique_ptr<const std::string>(own)->c_str()); }};
  // Reserving the pages turns a full /dev/shm into a refusal here, where it would otherwise be a crash at first use.
  if (posix_fallocate(file.get(), 0, static_cast<off_t>(bytes)) == 0) pages.map(file.get(), bytes);
  return pages;
}

SharedPages SharedPages::open(const std::string& name, size_t bytes) {
  const Descriptor file(shm_open(name.c_str(), O_RDWR, 0));
  SharedPages pages;
  if (file.get() >= 0) pages.map(file.get(), bytes);
  return pages;
}

void SharedPages::map(int descriptor, size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) return;
  data_ = {static_cast<std::byte*>(address), [bytes](std::byte* data) { munmap(data, bytes); }};
  size_ = bytes;
}

}  // namespace volley
