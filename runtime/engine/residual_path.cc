#include "runtime/engine/residual_path.h"

#include <utility>

#include "base/error.h"

namespace volley {
namespace {

template <class T>
Rows<T> part(Rows<T> all, Range rows) {
  return all.empty() ? Rows<T>() : all.slice(rows.first, rows.count);
}

}  // namespace

ResidualPath::ResidualPath(const StageMemory& memory, Operators& ops, Communicator& communicator, Rows<float> residual,
                           Range rows, bool shared)
    : memory_(memory),
      ops_(ops),
      communicator_(communicator),
      shared_(shared),
      own_(shared ? row_share(rows.count, memory.sharing.ranks, memory.sharing.rank) : Range{0, rows.count}),
      share_rows_(ceil_div(rows.count, memory.sharing.ranks)),
      residual_(part(residual, rows)),
      input_(part(memory.activations.block_in, rows)),
      output_(part(memory.activations.block_out, rows)),
      gains_(own(part(memory.activations.gains[0], rows))),
      spare_gains_(own(part(memory.activations.gains[1], rows))),
      outgoing_(part(memory.sharing.outgoing, rows)),
      incoming_(part(memory.sharing.incoming, rows)) {}

void ResidualPath::embed(const Batch& batch) {
  if (!memory_.embedding) throw Failure("this stage has no embedding");
  const int hidden = memory_.residual.hidden;
  ops_.embed(batch, *memory_.embedding, residual_);
  // The streams start alike, so one of them is enough to send.
  shared_ ? scatter(residual_.columns(0, hidden)) : communicator_.all_reduce(residual_.flat());
  for (int first = 0; first < residual_.cols; first += hidden) {
    const Rows<float> stream = residual_.columns(first, hidden);
    if (shared_) add_scattered(stream);
    if (memory_.tower && !batch.image_rows.empty())
      ops_.gather_rows(memory_.tower->output, batch.image_rows.subspan(own_.first, own_.count), own(stream));
  }
}

// Each byte crosses to the next stage once. Where all ranks hold all rows, each sends a part if they divide evenly.
std::span<float> ResidualPath::hop_share() const {
  const std::span<float> all = own(residual_).flat();
  const size_t ranks = memory_.sharing.ranks;
  if (shared_ || all.size() % ranks != 0) return all;
  return all.subspan(all.size() / ranks * memory_.sharing.rank, all.size() / ranks);
}

void ResidualPath::receive_now() {
  if (own_.count > 0) communicator_.receive_from_previous_stage(hop_share());
  if (hop_share().size() < own(residual_).flat().size())
    communicator_.all_gather(std::as_writable_bytes(residual_.flat()));
}

void ResidualPath::send() {
  finish_write();
  if (own_.count > 0) communicator_.send_to_next_stage(hop_share());
}

void ResidualPath::read(const ResidualReadWeights& weights) {
  const ResidualWrite pending = take_pending();
  std::swap(gains_, spare_gains_);
  if (own_.count > 0) ops_.read_residual({memory_.residual, weights, own(residual_), pending, own(input_), gains_});
  if (!shared_) return;
  // The owner too goes on with the rounded rows, so that all ranks have the same bits.
  ops_.pack_wire(own(input_), own(incoming_));
  communicator_.all_gather(shares(incoming_));
  ops_.unpack_wire(incoming_, input_);
}

void ResidualPath::write() {
  pending_ = {own(output_), gains_};
  unsummed_ = true;
}

void ResidualPath::write_whole() { pending_ = {.update = own(output_)}; }

void ResidualPath::make_whole() {
  finish_write();
  if (shared_) communicator_.all_gather(shares(residual_));
}

void ResidualPath::scatter(Rows<const float> rows) {
  ops_.pack_wire(rows, outgoing_);
  communicator_.all_to_all(shares(outgoing_), shares(incoming_));
}

void ResidualPath::add_scattered(Rows<float> rows) {
  const RowSharing& sharing = memory_.sharing;
  ops_.add_wire({incoming_.first(share_rows_ * sharing.ranks), share_rows_, sharing.rank, own(rows)});
}

ResidualWrite ResidualPath::take_pending() {
  if (std::exchange(unreceived_, false)) receive_now();
  if (std::exchange(unsummed_, false)) {
    shared_ ? scatter(output_) : communicator_.all_reduce(output_.flat());
    if (shared_) add_scattered(output_);
  }
  return std::exchange(pending_, {});
}

void ResidualPath::finish_write() {
  const ResidualWrite pending = take_pending();
  if (!pending.update.empty() && own_.count > 0) ops_.write_residual(pending, own(residual_));
}

}  // namespace volley
