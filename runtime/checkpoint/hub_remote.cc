#include "runtime/checkpoint/hub_remote.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <fstream>
#include <thread>
#include <utility>

#include "base/bytes.h"
#include "runtime/checkpoint/json_walk.h"

namespace volley {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxListingBytes = 64 * kMiB;
constexpr size_t kMaxTagBytes = 128;
constexpr Seconds kFirstPause{0.25};

// `advanced` says whether a failed attempt still got further than any before it.
void retry(int attempts, const std::function<void()>& attempt, const std::function<bool()>& advanced = {}) {
  for (int failures = 0;;) {
    try {
      return attempt();
    } catch (const TransientFailure&) {
      failures = advanced && advanced() ? 0 : failures + 1;
      if (failures >= attempts) throw;
      if (failures > 0) std::this_thread::sleep_for(kFirstPause * (1 << (failures - 1)));
    }
  }
}

HubListing parse_listing(std::string_view text, const std::string& url) {
  HubListing listing;
  walk_json(text, url, [&](std::span<const std::string> path, const JsonValue& value) {
    if (path.size() == 1 && path[0] == "sha") listing.commit = value.text;
    if (path.size() == 3 && path[0] == "siblings" && path[2] == "rfilename") listing.files.emplace(value.text);
  });
  if (!is_commit(listing.commit)) throw Failure("{} gives {:.64?} where a commit is needed", url, listing.commit);
  return listing;
}

// A large file is a redirect to a store, which names it differently and may refuse a HEAD.
bool links_large_file(const HttpReply& reply) {
  return reply.headers.contains("x-linked-etag") && reply.headers.contains("x-linked-size");
}

std::string tag_of(std::string etag, const std::string& url) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  if (etag.empty() || etag.size() > kMaxTagBytes || etag[0] == '.' || escape_for_url(etag) != etag) {
    throw Failure("{} has the ETag {:.64?}, which cannot name a file in the cache", url, etag);
  }
  return etag;
}

uint64_t size_of(const std::string& length, const std::string& url) {
  uint64_t size = 0;
  if (std::from_chars(length.data(), length.data() + length.size(), size).ec != std::errc()) {
    throw Failure("{} gives {:.64?} where a size is needed", url, length);
  }
  return size;
}

void check_range(const HttpReply& reply, uint64_t first_byte, const std::string& url) {
  const std::string range = reply.header("content-range");
  if (reply.status == 206 && range.starts_with(fmt::format("bytes {}-", first_byte))) return;
  throw Failure("{} sent the range {:.64?} when asked for the bytes from {}", url, range, first_byte);
}

}  // namespace

HubRemote::HubRemote(const HubSettings& settings, std::string repository)
    : settings_(settings), repository_(std::move(repository)), client_(settings.http) {}

HubListing HubRemote::list(const std::string& revision, int attempts) {
  const std::string url =
      fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, repository_, escape_for_url(revision));
  std::string text;
  const auto append = [&](const HttpReply&, std::string_view bytes) {
    text += bytes;
    if (text.size() > kMaxListingBytes) throw Failure("{} is larger than {}", url, format_bytes(kMaxListingBytes));
  };
  retry(attempts, [&] {
    text.clear();
    send({.url = url, .patience = settings_.metadata_timeout, .sink = append});
  });
  return parse_listing(text, url);
}

HubFile HubRemote::describe(const std::string& commit, const std::string& name) {
  const std::string url = url_of(commit, name);
  HttpReply reply;
  retry(kAttempts,
        [&] { reply = send({.url = url, .patience = settings_.metadata_timeout, .stop_at = links_large_file}); });
  const bool linked = links_large_file(reply);
  return {name, tag_of(reply.header(linked ? "x-linked-etag" : "etag"), url),
          size_of(reply.header(linked ? "x-linked-size" : "content-length"), url)};
}

HubRange HubRemote::read(const std::string& commit, const std::string& name, uint64_t offset, size_t count) {
  const std::string url = url_of(commit, name);
  HubRange range;
  const auto append = [&](const HttpReply& reply, std::string_view bytes) {
    check_range(reply, offset, url);
    if (bytes.size() > count - range.bytes.size())
      throw Failure("{} sent more than the {} bytes asked for", url, count);
    range.bytes += bytes;
  };
  retry(kAttempts, [&] {
    range = {};
    const HttpReply reply = send({.url = url,
                                  .patience = settings_.download_timeout,
                                  .first_byte = offset,
                                  .byte_count = count,
                                  .sink = append});
    const std::string sent = reply.header("content-range");
    range.file_size = size_of(sent.substr(sent.rfind('/') + 1), url);
    if (range.bytes.size() < count && offset + range.bytes.size() != range.file_size) {
      throw TransientFailure("{} sent {} of the {} bytes asked for", url, range.bytes.size(), count);
    }
  });
  return range;
}

void HubRemote::download(const std::string& commit, const HubFile& file, const fs::path& partial,
                         const FileProgress& progress) {
  const std::string url = url_of(commit, file.name);
  if (size_on_disk(partial) > file.size) remove(partial);
  uint64_t furthest = size_on_disk(partial);
  const auto attempt = [&] {
    const bool resumed = size_on_disk(partial) > 0;
    if (!resumed || size_on_disk(partial) < file.size) fetch_rest(url, file.size, partial, progress);
    if (matches_tag(partial, file.tag)) return;
    remove(partial);
    // The fault may lie in what an earlier download left.
    if (resumed) throw TransientFailure("{} does not have its SHA-256, {}", url, file.tag);
    throw Failure("{} does not have its SHA-256, {}", url, file.tag);
  };
  const auto advanced = [&] {
    const uint64_t before = std::exchange(furthest, std::max(furthest, size_on_disk(partial)));
    return furthest > before;
  };
  retry(kAttempts, attempt, advanced);
}

std::string HubRemote::url_of(const std::string& commit, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_, commit, escape_for_url(name, "/"));
}

HttpReply HubRemote::send(const HttpFetch& request) {
  HttpReply reply = client_.send(request);
  const int status = reply.status;
  if (status / 100 == 2 || (status / 100 == 3 && request.stop_at && request.stop_at(reply))) return reply;
  const std::string answer = fmt::format("HTTP {} from {}", status, request.url);
  const std::string code = reply.header("x-error-code");
  const std::string_view advice = settings_.http.token.empty() ? "set HF_TOKEN to a token that may read it"
                                                               : "check that your token (HF_TOKEN) may read it";
  if (code == "GatedRepo") {
    throw BadInput("{} is gated: accept its terms at {}/{}, and {} ({})", repository_, settings_.endpoint, repository_,
                   advice, answer);
  }
  if (code == "RevisionNotFound") throw BadInput("{} has no such revision ({})", repository_, answer);
  if (code == "EntryNotFound") throw BadInput("{} has no such file ({})", repository_, answer);
  // The hub does not tell a stranger whether a private repository exists.
  if (status == 401 || status == 404) {
    throw BadInput("{} was not found: check the name, or if it is private, {} ({})", repository_, advice, answer);
  }
  if (status == 403) throw BadInput("access to {} is forbidden: {} ({})", repository_, advice, answer);
  if (status == 408 || status == 429 || status >= 500) throw TransientFailure("{}", answer);
  throw Failure("{}", answer);
}

void HubRemote::fetch_rest(const std::string& url, uint64_t size, const fs::path& partial,
                           const FileProgress& progress) {
  std::ofstream out(partial, std::ios::binary | std::ios::app);
  const auto check_written = [&] {
    if (!out) throw Failure("cannot write {}: {}", partial.string(), std::strerror(errno));
  };
  check_written();
  uint64_t held = size_on_disk(partial);
  bool begun = false;
  const auto begin = [&](const HttpReply& reply) {
    if (reply.status == 206) return check_range(reply, held, url);
    resize_file(partial, held = 0);  // the server ignores ranges
  };
  const auto append = [&](const HttpReply& reply, std::string_view bytes) {
    if (!std::exchange(begun, true)) begin(reply);
    if (bytes.size() > size - held) throw Failure("{} is longer than the {} bytes that it should have", url, size);
    out << bytes << std::flush;
    check_written();
    progress(held += bytes.size());
  };
  send({.url = url, .patience = settings_.download_timeout, .first_byte = held, .sink = append});
  if (held != size) throw TransientFailure("{} ended after {} of its {} bytes", url, held, size);
}

}  // namespace volley
