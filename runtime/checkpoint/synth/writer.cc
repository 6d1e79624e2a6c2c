#include "runtime/checkpoint/synth/writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "runtime/checkpoint/input_file.h"

namespace volley::synth {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPieceBytes = 2 * kMiB;
constexpr std::string_view kTask = "writing weights";

std::string last_error() { return std::generic_category().message(errno); }

void require(bool done, const fs::path& file) {
  if (!done) throw Failure("cannot write {}: {}", file.string(), last_error());
}

Descriptor open_to_write(const fs::path& file, int flags = 0) {
  const int number = open(file.c_str(), O_WRONLY | O_CLOEXEC | flags, 0666);
  require(number >= 0, file);
  return Descriptor(number);
}

void write_at(const fs::path& file, uint64_t offset, std::span<const std::byte> bytes) {
  const Descriptor descriptor = open_to_write(file);
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    require(count > 0, file);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

// What has been made on the disk, which is removed again unless it is kept.
class Made {
 public:
  Made() = default;
  Made(const Made&) = delete;
  Made& operator=(const Made&) = delete;
  ~Made() {
    std::error_code ignored;  // a folder that someone else has put a file in stays
    for (auto path = paths_.rbegin(); path != paths_.rend(); ++path) fs::remove(*path, ignored);
  }

  void folders(const fs::path& folder) {
    if (folder.empty() || fs::exists(folder)) return;
    folders(folder.parent_path());
    if (fs::create_directory(folder)) paths_.push_back(folder);
  }

  fs::path unique_folder(const fs::path& parent) {
    std::string name = parent / "partial-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw BadInput("cannot write in {}: {}", parent.string(), last_error());
    return paths_.emplace_back(name);
  }

  void new_file(const fs::path& file, uint64_t bytes) {
    const Descriptor descriptor = open_to_write(file, O_CREAT | O_EXCL);
    paths_.push_back(file);
    require(ftruncate(descriptor.get(), static_cast<off_t>(bytes)) == 0, file);
  }

  void keep() { paths_.clear(); }

 private:
  std::vector<fs::path> paths_;
};

// Hands the tensors to threads a few rows at a time, in the order of the files.
class TensorWriter {
 public:
  TensorWriter(const std::vector<File>& files, fs::path folder) : files_(files), folder_(std::move(folder)) {
    for (const File& file : files) {
      for (const Tensor& tensor : file.tensors) total_ += tensor.bytes();
    }
  }

  void run(int threads, const Progress& progress) {
    const auto report = [&] {
      if (progress) progress(kTask, done_, total_);
    };
    report();
    {
      std::vector<std::jthread> helpers(threads - 1);
      for (std::jthread& helper : helpers) helper = std::jthread([&] { work([] {}); });
      work(report);
    }
    if (error_) std::rethrow_exception(error_);
    report();
  }

 private:
  struct Piece {
    const File* file;
    const Tensor* tensor;
    int64_t first_row;
    size_t bytes;
    uint64_t offset;
  };

  std::optional<Piece> take() {
    const std::lock_guard lock(mutex_);
    for (; file_ < files_.size() && tensor_ == files_[file_].tensors.size(); ++file_) tensor_ = start_ = 0;
    if (error_ || file_ == files_.size()) return std::nullopt;
    const File& file = files_[file_];
    const Tensor& tensor = file.tensors[tensor_];
    const int64_t rows = std::clamp<int64_t>(kPieceBytes / tensor.row_bytes, 1, tensor.rows - row_);
    const Piece piece{&file, &tensor, row_, rows * tensor.row_bytes,
                      file.header.size() + start_ + row_ * tensor.row_bytes};
    row_ += rows;
    if (row_ == tensor.rows) {
      row_ = 0;
      ++tensor_;
      start_ += round_up(tensor.bytes(), file.alignment);
    }
    return piece;
  }

  void work(const std::function<void()>& report) {
    try {
      std::vector<std::byte> buffer;
      while (const std::optional<Piece> piece = take()) {
        buffer.resize(std::max(buffer.size(), piece->bytes));
        const std::span bytes = std::span(buffer).first(piece->bytes);
        piece->tensor->fill(piece->first_row, bytes);
        write_at(folder_ / piece->file->name, piece->offset, bytes);
        done_ += piece->bytes;
        report();
      }
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }

  const std::vector<File>& files_;
  fs::path folder_;
  size_t total_ = 0;
  std::atomic<size_t> done_ = 0;

  std::mutex mutex_;  // for the rest
  size_t file_ = 0;
  size_t tensor_ = 0;
  uint64_t start_ = 0;  // of that tensor, after the header
  int64_t row_ = 0;
  std::exception_ptr error_;
};

uint64_t bytes_of(const std::vector<File>& files) {
  uint64_t total = 0;
  for (const File& file : files) total += file.bytes();
  return total;
}

// Otherwise a power cut could leave holes in a file that has its name.
void flush(const std::vector<File>& files, const fs::path& folder, const Progress& progress) {
  const uint64_t total = bytes_of(files);
  uint64_t done = 0;
  for (const File& file : files) {
    require(fdatasync(open_to_write(folder / file.name).get()) == 0, folder / file.name);
    done += file.bytes();
    if (progress) progress("flushing to disk", done, total);
  }
}

void require_room(const std::vector<File>& files, const fs::path& folder) {
  const uint64_t needed = bytes_of(files);
  const uint64_t available = fs::space(folder).available;
  if (needed <= available) return;
  throw DoesNotFit("the checkpoint takes {}, but {} has {} free; --ple-rows or a smaller --experts format shrinks it",
                   format_bytes(needed), folder.string(), format_bytes(available));
}

}  // namespace

void write_files(const std::vector<File>& files, const fs::path& folder, int threads, const Progress& progress) {
  Made made;
  made.folders(folder);
  require_room(files, folder);
  const fs::path partial = made.unique_folder(folder);
  for (const File& file : files) {
    made.new_file(partial / file.name, file.bytes());
    write_at(partial / file.name, 0, std::as_bytes(std::span(file.header)));
  }
  TensorWriter(files, partial).run(threads, progress);
  flush(files, partial, progress);
  for (const File& file : files) {
    // Takes the name first: a rename replaces whatever has it, and the kind that refuses is not on every file system.
    made.new_file(folder / file.name, 0);
    fs::rename(partial / file.name, folder / file.name);
  }
  fs::remove(partial);
  made.keep();
}

}  // namespace volley::synth
