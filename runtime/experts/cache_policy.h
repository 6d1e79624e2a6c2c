#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace volley {

struct ExpertId {
  int32_t layer = 0;  // counts from the stage's first
  int32_t expert = 0;

  friend bool operator==(const ExpertId&, const ExpertId&) = default;
};

struct CacheShape {
  int experts = 0;
  int top_k = 0;
  std::vector<int> pool_of_layer;
  std::vector<int> slots_of_layer;  // starting shares, which may be 0; slots move only between layers of one pool
};

struct ExpertUse {
  int32_t expert = 0;
  int32_t rows = 0;
  // Absent, but the step read it into a transit slot where it still lies: admitting it now costs no upload, and it
  // hits in the very next step.
  bool at_hand = false;
};

struct Admission {
  ExpertId expert;
  std::optional<ExpertId> victim;  // of the same pool; none takes a free slot

  friend bool operator==(const Admission&, const Admission&) = default;
};

// Decides which experts of a stage are resident. The same calls give the same decisions, which keeps the ranks of a
// tensor group in step without a message.
class CachePolicy {
 public:
  // Nothing is resident.
  explicit CachePolicy(CacheShape shape);

  // Takes the uses of [layers, experts] in earlier runs as the long-run rates.
  void set_heat(std::span<const uint64_t> uses);
  // Fills every layer's share with its hottest experts.
  std::vector<Admission> warm_start();

  // The distinct experts that a layer used in a step of `step_rows` rows.
  void observe(int layer, std::span<const ExpertUse> uses, int step_rows);
  // Ends the step, and counts the admissions as done. Those that are not at hand are uploaded during the next
  // step and hit from the one after. They are at most `most_uploads` and, unless that is 0, some that are sure to pay.
  std::vector<Admission> decide(int most_uploads);

  // Evicts nothing at once: a layer above its share loses slots as those below theirs admit experts. Failure if
  // the shares of a pool do not add up to its slots.
  void set_shares(std::span<const int> slots_of_layer);

  const CacheShape& shape() const { return shape_; }  // with the latest shares
  int residents(int layer) const { return static_cast<int>(layers_[layer].residents.size()); }
  std::vector<int> residents() const;  // of each layer
  // The rows that each of [layers, experts] has been given since the start.
  std::span<const uint64_t> uses() const { return uses_; }

 private:
  // An expert's uses for each token, averaged over the last few tokens, the topic and the long run.
  using Rates = std::array<float, 3>;

  struct Layer {
    std::vector<int32_t> residents;
    std::vector<float> scores;  // of the residents, during decide()
    float lowest_score = 0;
  };
  struct Candidate {
    ExpertId id;
    bool at_hand = false;
    float score = 0;
    float lead = 0;  // over the coldest resident of its layer
  };
  struct Place {
    int layer = 0;
    int index = 0;  // into its residents
  };
  enum class State : uint8_t { kAbsent, kCandidate, kResident };

  size_t index_of(ExpertId id) const { return static_cast<size_t>(id.layer) * shape_.experts + id.expert; }
  float mean_rate() const { return static_cast<float>(shape_.top_k) / static_cast<float>(shape_.experts); }
  float score(ExpertId id) const;
  void advance(int step_rows);
  void score_residents();
  void rank_candidates(bool may_upload);
  bool has_room(int layer) const;
  float bar(int layer, bool at_hand) const;
  std::optional<Place> coldest(int layer) const;
  std::optional<Place> coldest_above_share(int pool) const;
  std::optional<Admission> admit(const Candidate& candidate);
  void add_resident(ExpertId id);
  ExpertId remove_resident(Place place);

  CacheShape shape_;
  std::vector<Layer> layers_;
  std::vector<int> free_slots_;  // of each pool
  std::vector<State> states_;    // [layers, experts], as are the next two
  std::vector<uint64_t> uses_;
  // Stored times `inflation_`, which grows with every token, so that decay touches no expert.
  std::vector<Rates> rates_;
  Rates inflation_{1, 1, 1};
  Rates step_weights_{};   // what an expert gains from being used by every row of this step
  Rates score_weights_{};  // these undo the inflation
  bool in_step_ = false;
  int next_swept_ = 0;
  std::vector<Candidate> candidates_;
};

}  // namespace volley
