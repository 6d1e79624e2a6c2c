#include <algorithm>
#include <functional>

#include "base/error.h"
#include "parallel/transports.h"

namespace volley {
namespace {

std::span<const float> floats_of(const Message& message) {
  return {reinterpret_cast<const float*>(message.data()), message.size() / sizeof(float)};
}

class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(World& world, Grid grid, Backend& backend)
      : world_(world), backend_(backend), tp_(grid.tp), tp_rank_(grid.tp_rank(world.rank())) {}

  // Every rank adds the parts in rank order, so that all get the same bits.
  void all_reduce(std::span<float> values) override {
    if (tp_ == 1) return;
    std::vector<float> parts(values.size() * tp_);
    trade([&](int /*peer*/) { return std::as_bytes(values); }, std::as_writable_bytes(std::span(parts)));
    std::ranges::copy(values, share_of(std::span(parts), tp_rank_).begin());
    std::ranges::copy(share_of(std::span(parts), 0), values.begin());
    for (int peer = 1; peer < tp_; ++peer) {
      std::ranges::transform(values, share_of(std::span(parts), peer), values.begin(), std::plus());
    }
  }

  void all_gather_columns(Rows<float> values) override {
    if (tp_ == 1) return;
    backend_.wait();
    const int share = values.cols / tp_;
    std::vector<float> parts(static_cast<size_t>(values.rows) * values.cols);
    const auto part = [&](int peer, int row) { return share_of(std::span(parts), peer).subspan(row * share, share); };
    for (int row = 0; row < values.rows; ++row)
      std::copy_n(values[row] + tp_rank_ * share, share, part(tp_rank_, row).begin());
    all_gather(std::as_writable_bytes(std::span(parts)));
    for (int peer = 0; peer < tp_; ++peer) {
      for (int row = 0; row < values.rows; ++row) std::ranges::copy(part(peer, row), values[row] + peer * share);
    }
  }

  void gather_columns(Rows<float> values, int rows_each) override {
    if (tp_ == 1) return;
    backend_.wait();
    const size_t share = values.cols / tp_;
    std::vector<float> outgoing(rows_each * share * tp_);
    std::vector<float> incoming(outgoing.size());
    for (int row = 0; row < values.rows; ++row)
      std::copy_n(values[row] + tp_rank_ * share, share, &outgoing[row * share]);
    all_to_all(std::as_bytes(std::span(outgoing)), std::as_writable_bytes(std::span(incoming)));
    for (int part = 0; part < rows_each * tp_; ++part) {
      const int sender = part / rows_each;
      const int row = tp_rank_ * rows_each + part % rows_each;
      if (sender != tp_rank_ && row < values.rows)
        std::copy_n(&incoming[part * share], share, values[row] + sender * share);
    }
  }

  void all_gather(std::span<std::byte> shares) override {
    trade([&](int /*peer*/) { return share_of(shares, tp_rank_); }, shares);
  }

  void all_to_all(std::span<const std::byte> outgoing, std::span<std::byte> incoming) override {
    trade([&](int peer) { return share_of(outgoing, peer); }, incoming);
  }

  void send_to_next_stage(std::span<const float> values) override {
    backend_.wait();
    world_.send(world_.rank() + tp_, Channel::kStage, to_message(values));
  }

  void receive_from_previous_stage(std::span<float> values) override {
    backend_.wait();
    const Message message = receive(world_.rank() - tp_, Channel::kStage, values.size_bytes());
    std::ranges::copy(floats_of(message), values.begin());
  }

 private:
  Message receive(int from, Channel channel, size_t bytes) {
    Message message = world_.receive(from, channel);
    if (message.size() != bytes) throw Failure("rank {} sent {} bytes where {} were due", from, message.size(), bytes);
    return message;
  }

  template <class T>
  std::span<T> share_of(std::span<T> shares, int peer) const {
    return shares.subspan(shares.size() / tp_ * peer, shares.size() / tp_);
  }

  // Sends each other rank of the stage its bytes, and puts what it sends in its share of `incoming`.
  void trade(const std::function<std::span<const std::byte>(int peer)>& bytes_for, std::span<std::byte> incoming) {
    backend_.wait();
    const int first = world_.rank() - tp_rank_;
    for (int peer = 0; peer < tp_; ++peer) {
      if (peer != tp_rank_) world_.send(first + peer, Channel::kCollective, to_message(bytes_for(peer)));
    }
    for (int peer = 0; peer < tp_; ++peer) {
      const std::span<std::byte> share = share_of(incoming, peer);
      if (peer != tp_rank_) std::ranges::copy(receive(first + peer, Channel::kCollective, share.size()), share.begin());
    }
  }

  World& world_;
  Backend& backend_;
  int tp_;
  int tp_rank_;
};

}  // namespace

std::unique_ptr<Communicator> connect_host_communicator(World& world, Grid grid, Backend& backend) {
  return std::make_unique<HostCommunicator>(world, grid, backend);
}

}  // namespace volley
