#include "runtime/engine/parking/parking.h"

#include <algorithm>
#include <iterator>
#include <thread>
#include <utility>

#include "runtime/engine/parking/prefix_store.h"

namespace volley {
namespace {

using Clock = std::chrono::steady_clock;
using Held = BlockTable::Held;
using Kind = ParkingOrder::Kind;

// A request waits for the store as long as its prefill would take, but at least this long: a busy host is not a dead
// disk.
constexpr Seconds kLeastReadPatience{5};
// A server ends its ranks 20 seconds after it has asked them to stop.
constexpr Seconds kStopPatience{15};

// A request shares the pages before the last one of what it finds on the device.
int shared_pages(int cached) { return std::max(cached - 1, 0) / kPageTokens; }

std::vector<ParkedPart> parts_in(std::span<const Held> entries, std::span<const int32_t> device_pages = {}) {
  std::vector<ParkedPart> parts;
  for (const Held& entry : entries) {
    const int32_t page = device_pages.empty() ? 0 : device_pages[(entry->key.length - 1) / kPageTokens];
    parts.push_back({entry->key, entry->blocks, page});
  }
  return parts;
}

size_t block_bytes_of_all(const Plan& plan) {
  size_t bytes = 0;
  for (const RankPlan& rank : plan.ranks) bytes += rank.parked.block_bytes;
  return bytes;
}

}  // namespace

Parking::Parking(const Plan& plan, const Digest& job, const PrefixStore* store, ParkingLink link)
    : job_(job),
      store_(store),
      link_(std::move(link)),
      ranks_(static_cast<int>(plan.ranks.size())),
      block_bytes_(block_bytes_of_all(plan)),
      costs_(plan),
      table_(plan.parking.blocks, plan.parking.state_blocks) {}

PrefixKeys Parking::keys_of(const DevicePrefix& prefix) const {
  return {job_, prefix.partition, prefix.tokens, prefix.slot.has_value()};
}

PrefixKeys Parking::keys_of(const PrefixQuery& query) const {
  return {job_, query.partition, query.tokens, query.recurrent};
}

void Parking::copy(std::vector<StateCopy> copies, std::vector<PageCopy> page_copies) const {
  if (copies.empty() && page_copies.empty()) return;
  link_.send({.kind = Kind::kCopy, .copies = std::move(copies), .page_copies = std::move(page_copies)});
}

// Adds those that are in RAM to `held`, so that making room for the others cannot evict them. Returns the others.
std::vector<ParkedKey> Parking::hold(std::span<const ParkedKey> keys, std::vector<Held>& held) const {
  std::vector<ParkedKey> absent;
  for (const ParkedKey& key : keys) {
    if (Held entry = table_.find(key)) {
      held.push_back(std::move(entry));
    } else {
      absent.push_back(key);
    }
  }
  return absent;
}

void Parking::park(const DevicePrefix& prefix) {
  const PrefixKeys keys = keys_of(prefix);
  const std::vector<ParkedKey> parts = keys.parts(0, keys.length());
  const int blocks = table_.blocks_for(parts);
  if (parts.empty() || !costs_.ram_pays(keys.length(), blocks) || !copy_to_ram(prefix, parts)) return;
  const Held last = table_.find(parts.back());
  last->hits = std::max(last->hits, prefix.hits);
  if (!last->author) last->author = prefix.author;
  table_.touch(std::span(parts).first(prefix.likely || !prefix.slot ? parts.size() : parts.size() - 1));
  if (prefix.turn) demote_earlier_turns(keys, prefix.author);
  // One that is larger than the store would only push out all others.
  if (store_ == nullptr || !prefix.likely || blocks * costs_.host_block_bytes() > store_->limit_bytes()) return;
  DiskJob write;
  hold(parts, write.parts);
  start_job(Kind::kWrite, std::move(write));
}

bool Parking::copy_to_ram(const DevicePrefix& prefix, std::span<const ParkedKey> parts) {
  std::vector<Held> present;
  const std::optional<std::vector<Held>> added = table_.allocate(hold(parts, present));
  if (!added || added->empty()) return added.has_value();
  link_.send({.kind = Kind::kPark, .parts = parts_in(*added, prefix.pages), .slot = prefix.slot.value_or(0)});
  for (const Held& entry : *added) table_.add(entry);
  ++counts_.prefixes;
  return true;
}

// Otherwise the states of one long conversation would push out all others. A tail that was resumed more than once is a
// shared one, such as a system prompt's.
void Parking::demote_earlier_turns(const PrefixKeys& keys, uint64_t author) {
  std::vector<Held> tails = table_.tails();
  std::erase_if(tails, [&](const Held& tail) { return !tail->rank.first || tail->hits > 1 || tail->author == author; });
  std::vector<Held> passed;
  std::ranges::copy_if(tails, std::back_inserter(passed), [&](const Held& tail) {
    return tail->key.length < keys.length() && tail->key == keys.tail(tail->key.length);
  });
  // The end of an answer that the client has rewritten is not among them, but its author's turn is.
  std::erase_if(tails, [&](const Held& tail) {
    return std::ranges::none_of(passed, [&](const Held& turn) {
      return turn == tail || (turn->author && turn->author == tail->author && turn->key.length < tail->key.length);
    });
  });
  for (const Held& tail : tails) table_.demote(tail->key);
  if (store_ != nullptr && !tails.empty()) link_.send({.kind = Kind::kDemote, .parts = parts_in(tails)});
}

void Parking::store_before_stop(std::span<const DevicePrefix> prefixes) {
  const Clock::time_point start = Clock::now();
  const auto left = [&] { return kStopPatience - (Clock::now() - start); };
  for (DevicePrefix prefix : prefixes) {
    // Writes hold their blocks, and the next prefix may need them.
    finish_disk_jobs(left());
    if (left() <= Seconds::zero()) return;
    const PrefixKeys keys = keys_of(prefix);
    const auto stored = [&](const ParkedKey& key) { return store_->holds(key); };
    prefix.likely = true;
    if (!std::ranges::all_of(keys.parts(0, keys.length()), stored)) park(prefix);
  }
  finish_disk_jobs(left());
}

// Falling.
std::vector<int> Parking::tail_lengths(bool with_store) const {
  std::vector<int> lengths = with_store ? store_->tail_lengths() : std::vector<int>();
  for (const Held& tail : table_.tails()) lengths.push_back(tail->key.length);
  std::ranges::sort(lengths, std::greater());
  lengths.erase(std::ranges::unique(lengths).begin(), lengths.end());
  return lengths;
}

// The longest prefix of which each part is on the device or parked, or `cached` if none is longer.
int Parking::longest(const PrefixKeys& keys, int cached, bool with_store) const {
  const auto parked = [&](const ParkedKey& key) { return table_.find(key) || (with_store && store_->holds(key)); };
  int pages = shared_pages(cached);
  while (pages < keys.pages() && parked(keys.page(pages))) ++pages;
  if (!keys.recurrent()) return std::max(pages * kPageTokens, cached);
  const int most = std::min(keys.length(), (pages + 1) * kPageTokens);
  for (const int length : tail_lengths(with_store)) {
    if (length > cached && length <= most && parked(keys.tail(length))) return length;
  }
  return cached;
}

std::optional<ParkedPrefix> Parking::find(const PrefixQuery& query) const { return find(keys_of(query), query.cached); }

std::optional<ParkedPrefix> Parking::find(const PrefixKeys& keys, int cached) const {
  ParkedPrefix prefix{.length = longest(keys, cached, /*with_store=*/false)};
  if (prefix.length == cached) return std::nullopt;
  prefix.keys = keys.parts(0, prefix.length);
  const auto lacking = std::span(prefix.keys).subspan(shared_pages(cached));
  if (!costs_.ram_pays(prefix.length - cached, table_.blocks_for(lacking))) return std::nullopt;
  hold(lacking, prefix.parts);
  return prefix;
}

void Parking::restore(const ParkedPrefix& prefix, Sequence& sequence) {
  link_.send({.kind = Kind::kRestore, .parts = parts_in(prefix.parts, sequence.pages), .slot = sequence.slot});
  bool from_store = false;
  for (const Held& part : prefix.parts) from_store |= std::exchange(part->from_store, false);
  (from_store ? counts_.tokens_from_store : counts_.tokens_from_ram) += prefix.length - sequence.processed;
  sequence.processed = prefix.length;
  ++prefix.parts.back()->hits;
  table_.touch(prefix.keys);
}

std::shared_ptr<const DiskJob> Parking::fetch(const PrefixQuery& query) {
  if (store_ == nullptr) return nullptr;
  const PrefixKeys keys = keys_of(query);
  const int length = longest(keys, query.cached, /*with_store=*/true);
  const std::optional<ParkedPrefix> in_ram = find(keys, query.cached);
  const int gain = length - (in_ram ? in_ram->length : query.cached);
  if (gain <= 0) return nullptr;
  const std::vector<ParkedKey> parts = keys.parts(shared_pages(query.cached), length);
  DiskJob read{.patience = std::max(costs_.prefill(gain), kLeastReadPatience)};
  const std::vector<ParkedKey> absent = hold(parts, read.parts);
  if (absent.empty() || !costs_.store_pays(gain, table_.blocks_for(parts), table_.blocks_for(absent))) return nullptr;
  for (const auto& [number, job] : jobs_) {
    if (job->unread.empty()) continue;
    // Requests that arrive together share a read. After one has hung, no other is queued behind it.
    if (job->unread.back()->key == absent.back() || Clock::now() - job->start > job->patience) return job;
  }
  std::optional<std::vector<Held>> unread = table_.allocate(absent);
  if (!unread) return nullptr;
  read.unread = std::move(*unread);
  read.parts.insert(read.parts.end(), read.unread.begin(), read.unread.end());
  return start_job(Kind::kRead, std::move(read));
}

std::shared_ptr<DiskJob> Parking::start_job(Kind kind, DiskJob job) {
  job.ranks_left = ranks_;
  link_.send({.kind = kind, .parts = parts_in(kind == Kind::kRead ? job.unread : job.parts), .job = next_job_});
  return jobs_[next_job_++] = std::make_shared<DiskJob>(std::move(job));
}

void Parking::poll() {
  if (jobs_.empty()) return;
  for (const auto [number, succeeded] : link_.take_ended_jobs()) {
    DiskJob& job = *jobs_.at(number);
    if (!succeeded && !std::exchange(job.failed, true)) {
      ++(job.unread.empty() ? counts_.failed_writes : counts_.failed_reads);
    }
    if (--job.ranks_left > 0) continue;
    end_job(job);
    jobs_.erase(number);
  }
}

// What was read counts only now that every rank has its share.
void Parking::end_job(DiskJob& job) {
  if (job.failed || job.unread.empty()) return;
  std::vector<ParkedKey> keys;
  for (const Held& entry : job.unread) {
    entry->from_store = true;
    table_.add(entry);
    keys.push_back(entry->key);
  }
  table_.touch(keys);
  costs_.note_read(table_.blocks_for(keys), Clock::now() - job.start);
}

bool Parking::finish_disk_jobs(Seconds patience) {
  const Clock::time_point start = Clock::now();
  for (poll(); !jobs_.empty() && Clock::now() - start < patience; poll()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return jobs_.empty();
}

void Parking::forget(const PrefixQuery& query) {
  const PrefixKeys keys = keys_of(query);
  ParkingOrder order{.kind = Kind::kRemove};
  for (int index = 0; index < keys.pages(); ++index) order.parts.push_back({keys.page(index)});
  for (const int length : tail_lengths(has_store())) {
    if (query.recurrent && length <= keys.length()) order.parts.push_back({keys.tail(length)});
  }
  for (const ParkedPart& part : order.parts) table_.remove(part.key);
  if (store_ != nullptr) link_.send(order);
}

ParkingStats Parking::stats() const {
  ParkingStats stats = counts_;
  stats.ram_bytes = table_.size() * block_bytes_;
  stats.ram_used_bytes = table_.used() * block_bytes_;
  if (store_ == nullptr) return stats;
  stats.store_bytes = store_->limit_bytes();
  stats.store_used_bytes = store_->used_bytes();
  return stats;
}

}  // namespace volley
