#pragma once

#include <span>

#include "model/memory/stage_memory.h"
#include "parallel/communicator.h"

namespace volley {

// The residual of some of a step's rows on its way through a stage, with all that tensor ranks and stages send each
// other for it. A block takes input() and leaves its part of the result in output().
class ResidualPath {
 public:
  // If they are `shared`, the ranks divide `rows`: see row_sharing.h.
  ResidualPath(const StageMemory& memory, Operators& ops, Communicator& communicator, Rows<float> residual, Range rows,
               bool shared);

  Rows<float> residual() const { return residual_; }
  Rows<float> input() const { return input_; }
  Rows<float> output() const { return output_; }

  void embed(const Batch& batch);
  // Like write(), it takes effect when the rows are next needed.
  void receive() { unreceived_ = true; }
  void send();

  // Sets input().
  void read(const ResidualReadWeights& weights);
  // Adds output(), summed over the ranks. The work is left to the next read, which fuses it.
  void write();
  // The same for an output that is whole on every rank, and takes no gains.
  void write_whole();
  // Brings every row of residual() up to date on every rank.
  void make_whole();

 private:
  template <class T>
  Rows<T> own(Rows<T> rows) const {
    return rows.empty() ? rows : rows.slice(own_.first, own_.count);
  }
  // The memory of the rows, in an equal share for each rank.
  template <class T>
  std::span<std::byte> shares(Rows<T> rows) const {
    return std::as_writable_bytes(rows.first(share_rows_ * memory_.sharing.ranks).flat());
  }

  void receive_now();
  void scatter(Rows<const float> rows);
  void add_scattered(Rows<float> rows);
  ResidualWrite take_pending();
  void finish_write();
  std::span<float> hop_share() const;

  const StageMemory& memory_;
  Operators& ops_;
  Communicator& communicator_;
  bool shared_;
  Range own_;
  int share_rows_;
  Rows<float> residual_;
  Rows<float> input_;
  Rows<float> output_;
  Rows<float> gains_;
  Rows<float> spare_gains_;
  Rows<Half> outgoing_;
  Rows<Half> incoming_;
  ResidualWrite pending_;
  bool unreceived_ = false;
  bool unsummed_ = false;
};

}  // namespace volley
