#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "planner/advice.h"
#include "planner/cost/fit.h"
#include "runtime/capacity/capacity.h"

// What volley plan and bench --calibrate print; docs/planning.md describes the JSON.
namespace volley {

inline constexpr size_t kChartedLayouts = 3;

struct LayoutLoad {
  int replicas = 1;
  int tp = 1;
  int pp = 1;
  LoadPrediction load;
  std::vector<LoadPrediction> curve;  // for the chart: the same plans with fewer users, and with these
};

struct PlanReport {
  ModelSpec model;
  std::vector<RankDevice> devices;  // used or not
  Objective objective = Objective::kLatency;
  Plan plan;                   // after a refusal, the plan that came nearest to fitting
  std::string head_left_out;   // why, if the family has an MTP head and the plan does not
  std::string tower_left_out;  // the same for its vision tower
  std::vector<Plan> further_replicas;
  Demand demand;
  double speculative_speed = 0;
  std::vector<LayoutLoad> loads;  // the chosen layout first; empty without a workload
  std::optional<int> max_users;
  std::optional<Refusal> refusal;
  std::vector<Suggestion> suggestions;
  std::string command;
  bool for_server = false;
  bool saved = false;    // whether the files that it names were written
  std::string hostfile;  // empty on one host
  std::string hostfile_path;

  int replicas() const { return 1 + static_cast<int>(further_replicas.size()); }
  // With what all replicas need of each.
  std::vector<HostPlan> hosts() const;
};

// A row of --compare.
struct FormatReport {
  std::string flags;
  size_t download_bytes = 0;
  std::optional<PlanReport> report;
  std::string problem;  // why there is none
};

std::string plan_table(const PlanReport& report);
std::string plan_json(const PlanReport& report);
std::string plan_html(const PlanReport& report);
std::string comparison_table(std::span<const FormatReport> formats, bool under_load);
std::string comparison_json(std::span<const FormatReport> formats);

// Parts of those, for a plan with a workload.
std::string load_table(const PlanReport& report);
std::string load_chart(const PlanReport& report);

// Words that the table and the page share.
std::string spaced(std::string_view name);
std::string format_seconds(double seconds);
std::string plan_headline(const PlanReport& report);
std::string settings_line(const PlanReport& report);
std::string model_line(const ModelSpec& model);
std::string layout_name(int replicas, int tp, int pp);
std::string workload_line(const PlanReport& report);
std::string most_users_line(const PlanReport& report);
std::string host_line(const HostPlan& host);
std::string prediction_basis(const Plan& plan);
std::string ranges_line(const Plan& plan);  // empty if it has none
std::string gain_line(const Suggestion& suggestion);
size_t most_ram(const PlanReport& report);  // that a host must have
double resident_share(const Plan& plan);
Link link_within(const Plan& plan, int stage);
std::vector<RankDevice> unused_devices(const PlanReport& report);

struct TimedSetting {
  std::string name;
  Measurement token;
  Measurement prefill;
  std::vector<std::pair<std::string, Measurement>> steps;  // short prompts, and decode steps of several rows
};

struct Calibration {
  DeviceSpec device;  // with the fitted constants
  std::vector<TimedSetting> settings;
  std::optional<HostSpec> host;  // of a GPU
};

std::string calibration_table(const Calibration& calibration);
std::string calibration_json(const Calibration& calibration);
std::string host_rates_table(const HostSpec& host);
std::string host_rates_json(const HostSpec& host);

}  // namespace volley
