#include "launch/cli/output_files.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/output_file.h"
#include "runtime/checkpoint/gguf/companions.h"
#include "runtime/text/tokenizer_names.h"

namespace volley {
namespace {

namespace fs = std::filesystem;

struct NamedFile {
  std::string role;  // its flag, or what it is to the command
  fs::path path;
};

void add(std::vector<NamedFile>& files, std::string role, const std::optional<std::string>& path) {
  if (path) files.push_back({std::move(role), *path});
}

// A model's folder is also a natural place for plans and traces, so not every file in it counts.
bool belongs_to_checkpoint(const fs::path& file) {
  constexpr std::array kEndings{
      ".safetensors", ".gguf", ".index.json", "config.json", ".jinja", "chat_template.json", "special_tokens_map.json"};
  return is_tokenizer_file(file) ||
         std::ranges::any_of(kEndings, [&](const char* ending) { return file.string().ends_with(ending); });
}

// These may also lie a folder up.
void add_companions(std::vector<NamedFile>& files, const fs::path& gguf) {
  for (const Companion kind : {Companion::kMtpHead, Companion::kProjector}) {
    for (const std::string& path : find_companions(kind, gguf)) files.push_back({"a file of the model", path});
  }
}

void add_model(std::vector<NamedFile>& files, const fs::path& model) {
  if (model.empty()) return;
  const std::string role = "a file of the model";
  std::error_code error;
  const bool is_folder = fs::is_directory(model, error);
  if (!is_folder) files.push_back({role, model});
  // Shards, MTP heads and PLE tables lie beside a GGUF file, or in a folder beside it.
  if (!is_folder && model.extension() != ".gguf") return;
  if (!is_folder) add_companions(files, model);
  const fs::path folder = is_folder ? model : fs::absolute(model).parent_path();
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied, error), end;
       entry != end; entry.increment(error)) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    if (is_folder ? belongs_to_checkpoint(*entry) : entry->path().extension() == ".gguf") {
      files.push_back({role, *entry});
    }
  }
}

std::vector<NamedFile> inputs_of(const Options& options, const std::string& model) {
  std::vector<NamedFile> files{{"standard input", "/dev/stdin"}, {"the text", options.score.file}};
  add(files, "the cluster file", options.plan.cluster);
  add(files, "the plan", options.plan_file);
  add(files, "the heat profile", options.heat);
  add(files, "the reference", options.score.reference);
  add(files, "the file of API keys", options.serve.api_key_file);
  for (const std::string& file : options.device_files) add(files, "a device file", file);
  add_model(files, model);
  add_model(files, options.draft_model);
  add_model(files, options.mmproj);
  return files;
}

std::vector<NamedFile> outputs_of(const Options& options) {
  std::vector<NamedFile> files;
  add(files, "--out", options.plan.out);
  add(files, "--html", options.plan.html);
  add(files, "--trace", options.trace);
  add(files, "--save-reference", options.score.save_reference);
  add(files, "--calibrate", options.calibrate);
  add(files, "--calibrate-host", options.calibrate_host);
  return files;
}

// Also through symbolic or hard links. Pipes and devices do not count, as they hold nothing that could be lost.
bool would_replace(const fs::path& output, const fs::path& other) {
  std::error_code ignored;
  if (other.empty()) return false;
  if (fs::exists(output, ignored))
    return fs::is_regular_file(output, ignored) && fs::equivalent(output, other, ignored);
  return fs::weakly_canonical(fs::absolute(output), ignored) == fs::weakly_canonical(fs::absolute(other), ignored);
}

}  // namespace

void check_output_files(const Options& options, const std::string& model) {
  std::vector<NamedFile> outputs = outputs_of(options);
  if (outputs.empty()) return;
  for (const NamedFile& output : outputs) check_writable(output.path);
  if (options.plan.out) add(outputs, "--out's hostfile", hostfile_of(*options.plan.out));
  std::vector<NamedFile> taken = inputs_of(options, model);
  for (const auto& [flag, path] : outputs) {
    for (const NamedFile& other : taken) {
      if (!would_replace(path, other.path)) continue;
      throw BadInput("{} {} would replace {}; name another file", flag, path.string(), other.role);
    }
    // What is written to a descriptor follows what is there.
    if (!descriptor_named_by(path)) taken.push_back({"the file of " + flag, path});
  }
}

void write_output_file(const std::string& path, std::string_view bytes, const Output& output) {
  descriptor_named_by(path) == STDOUT_FILENO ? output.write(bytes) : write_file(path, bytes);
}

}  // namespace volley
