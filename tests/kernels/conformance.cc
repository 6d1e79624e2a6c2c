#include "tests/kernels/conformance.h"

#include <fmt/format.h>

namespace volley {

void Conformance::SetUp() {
  if (GetParam() == "cpu") {
    twin_ = std::make_unique<Twin>(make_cpu_backend(3), false);
    return;
  }
  const GpuSurvey survey = survey_gpus();
  if (survey.gpus.empty()) GTEST_SKIP() << survey.why_none;
  twin_ = std::make_unique<Twin>(make_cuda_backend(0, Seconds{60}), true);
}

void expect_agreement(Twin& twin, const std::string& what, size_t scratch_bytes, const std::vector<Output>& outputs,
                      const Twin::Work& work) {
  const std::string report = twin.run(scratch_bytes, outputs, work);
  if (!report.empty()) ADD_FAILURE() << what << "\n" << report;
}

std::string vtext(fmt::string_view format, fmt::format_args arguments) { return fmt::vformat(format, arguments); }

INSTANTIATE_TEST_SUITE_P(Backends, Conformance, testing::Values("cpu", "cuda"),
                         [](const auto& instance) { return instance.param; });

}  // namespace volley
