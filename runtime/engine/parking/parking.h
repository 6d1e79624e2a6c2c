#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/engine/parking/block_table.h"
#include "runtime/engine/parking/order.h"
#include "runtime/engine/parking/return_costs.h"
#include "runtime/engine/parking/stats.h"

namespace volley {

class PrefixStore;

// How rank 0 reaches all ranks, itself included.
struct ParkingLink {
  std::function<void(const ParkingOrder&)> send;
  // The disk jobs that have ended, once for each rank. It may leave some for a later call, so as not to hold up a step.
  std::function<std::vector<EndedJob>()> take_ended_jobs;
};

// A prefix as the device holds it after the steps and copies that have been sent so far.
struct DevicePrefix {
  std::vector<int32_t> tokens;
  CachePartition partition{};
  std::span<const int32_t> pages;
  std::optional<int> slot;  // in a model with recurrent state
  uint64_t author = 0;      // the request that saved it
  int hits = 0;
  bool likely = true;  // to be resumed; the others are the first to go
  bool turn = false;   // whether it is a conversation's latest turn, which outdates the earlier ones
};

// The tokens at which a request could resume, of which the device has the first `cached`.
struct PrefixQuery {
  std::span<const int32_t> tokens;
  CachePartition partition{};
  int cached = 0;
  bool recurrent = false;
};

// A prefix in RAM. It stays there while this lives.
struct ParkedPrefix {
  int length = 0;
  std::vector<ParkedKey> keys;          // of all its parts
  std::vector<BlockTable::Held> parts;  // the last of them: those that the device lacks
};

// A read or a write of the store that all ranks have been given. Its parts stay in RAM while this lives.
struct DiskJob {
  using Clock = std::chrono::steady_clock;

  // Whether a request should go on waiting for it.
  bool pending() const { return ranks_left > 0 && !failed && Clock::now() - start < patience; }

  std::vector<BlockTable::Held> parts;
  std::vector<BlockTable::Held> unread;  // those of the parts that it reads; none in a write
  int ranks_left = 0;
  bool failed = false;
  Clock::time_point start = Clock::now();
  Seconds patience{};
};

// Rank 0's side of parking. It alone decides what is parked and what comes back, so the ranks cannot disagree.
// docs/parking.md has its rules.
class Parking {
 public:
  // `job` stands for all ranks' weights, settings and layout. `store` is rank 0's, if there is one, and must outlive
  // it.
  Parking(const Plan& plan, const Digest& job, const PrefixStore* store, ParkingLink link);

  bool has_store() const { return store_ != nullptr; }
  // Has the ranks make copies now that were meant for the next step, since what is parked or restored depends on them.
  void copy(std::vector<StateCopy> copies, std::vector<PageCopy> page_copies) const;
  // Copies to RAM what is not there yet, and has a likely prefix written to the store. It does nothing if reading the
  // tokens again would be faster, or there is no room.
  void park(const DevicePrefix& prefix);
  // Gives the store those that it lacks, and waits a while for all writes.
  void store_before_stop(std::span<const DevicePrefix> prefixes);

  // Starts to bring a prefix from the store to RAM, if that pays. Otherwise null.
  std::shared_ptr<const DiskJob> fetch(const PrefixQuery& query);
  // The longest prefix in RAM, if restoring it pays.
  std::optional<ParkedPrefix> find(const PrefixQuery& query) const;
  // Copies it to the pages and the slot of a sequence that has started at the query's `cached` tokens.
  void restore(const ParkedPrefix& prefix, Sequence& sequence);
  // A request has saved a turn at the end of these tokens, so the turns before it are less likely to return.
  void note_turn(const PrefixQuery& query, uint64_t author) { demote_earlier_turns(keys_of(query), author); }
  // Drops every prefix of these tokens from RAM and from the store.
  void forget(const PrefixQuery& query);

  // Learns which disk jobs have ended.
  void poll();
  // Returns whether all disk jobs ended within `patience`. With several ranks, no step may be in flight.
  bool finish_disk_jobs(Seconds patience);
  ParkingStats stats() const;

 private:
  PrefixKeys keys_of(const DevicePrefix& prefix) const;
  PrefixKeys keys_of(const PrefixQuery& query) const;
  std::vector<int> tail_lengths(bool with_store) const;
  int longest(const PrefixKeys& keys, int cached, bool with_store) const;
  std::optional<ParkedPrefix> find(const PrefixKeys& keys, int cached) const;
  std::vector<ParkedKey> hold(std::span<const ParkedKey> keys, std::vector<BlockTable::Held>& held) const;
  bool copy_to_ram(const DevicePrefix& prefix, std::span<const ParkedKey> parts);
  void demote_earlier_turns(const PrefixKeys& keys, uint64_t author);
  std::shared_ptr<DiskJob> start_job(ParkingOrder::Kind kind, DiskJob job);
  void end_job(DiskJob& job);

  Digest job_;
  const PrefixStore* store_;
  ParkingLink link_;
  int ranks_;
  size_t block_bytes_;  // on all ranks together
  ReturnCosts costs_;
  BlockTable table_;
  std::map<uint64_t, std::shared_ptr<DiskJob>> jobs_;  // that some rank has not reported yet
  uint64_t next_job_ = 0;
  ParkingStats counts_;
};

}  // namespace volley
