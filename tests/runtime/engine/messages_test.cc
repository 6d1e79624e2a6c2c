#include "runtime/engine/messages/messages.h"

#include <gmock/gmock.h>

#include <cmath>

#include "base/error.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::IsEmpty;

template <class Command>
Command sent_as_command(const Command& command) {
  return std::get<Command>(decode_command(encode_command(command)));
}

template <class Reply>
Reply sent_as_reply(const Reply& reply) {
  return decode_reply<Reply>(encode_reply(reply));
}

TEST(RankMessages, AStepArrivesWhole) {
  const Step step = sent_as_command(
      Step{.copies = {{1, 2}},
           .page_copies = {{3, 4}},
           .rows = {{5, 6, 7}, {8, 9, 10}},
           .segments = {{11, 12, 13, 14, 1}},
           .pages = {15, 16},
           .preceding = {kNoToken, 17},
           .output_rows = {18},
           .requests = {{{0.5F, 19, 0.25F, 0.125F, 1.5F, -2, 3, UINT64_MAX}, 20, 21, {22, 23}, {24, 25}}, {}},
           .seen = {{26, 27, -0.5F}},
           .masks = {UINT32_MAX},
           .ranked = {28},
           .describe = true,
           .buckets = {29},
           .drafts = {{30, 31, 32, 0}, {33, 34, 35, std::nullopt}},
           .draft_tokens = {44, 45},
           .images = {{36, 37, {38, 39, 2}}},
           .tower = {{40, 41, 3}, {42, 43}, {0, 255}}});
  EXPECT_THAT(step,
              FieldsAre(ElementsAre(FieldsAre(1, 2)), ElementsAre(FieldsAre(3, 4)),
                        ElementsAre(FieldsAre(5, 6, 7), FieldsAre(8, 9, 10)), ElementsAre(FieldsAre(11, 12, 13, 14, 1)),
                        ElementsAre(15, 16), ElementsAre(kNoToken, 17), ElementsAre(18), testing::SizeIs(2),
                        ElementsAre(FieldsAre(26, 27, -0.5F)), ElementsAre(UINT32_MAX), ElementsAre(28), true,
                        ElementsAre(29), ElementsAre(FieldsAre(30, 31, 32, 0), FieldsAre(33, 34, 35, std::nullopt)),
                        ElementsAre(44, 45), ElementsAre(FieldsAre(36, 37, FieldsAre(38, 39, 2))),
                        FieldsAre(FieldsAre(40, 41, 3), Range{42, 43}, ElementsAre(0, 255))));
  EXPECT_THAT(step.requests.at(0), FieldsAre(FieldsAre(0.5F, 19, 0.25F, 0.125F, 1.5F, -2, 3, UINT64_MAX), 20, 21,
                                             Range{22, 23}, Range{24, 25}, false));
  EXPECT_EQ(step.requests.at(1).forced, kNoToken);
}

// Protobuf leaves out fields that are zero or empty, which must not turn one command into another.
TEST(RankMessages, CommandsThatHoldOnlyZerosKeepTheirKind) {
  EXPECT_THAT(sent_as_command(Step{}).rows, IsEmpty());
  EXPECT_EQ(sent_as_command(Placement{}).version, 0);
  EXPECT_THAT(sent_as_command(DecodeLoad{0, 2, 3.5, 4}), testing::FieldsAre(0, 2, 3.5, 4));
  EXPECT_EQ(sent_as_command(RankAction{}), RankAction{});
}

TEST(RankMessages, AFailedSampleArrivesAsSuch) {
  const StepResult result =
      sent_as_reply(StepResult{{{kNoToken, NAN, 1}, {2, -INFINITY, 3}}, {{}, {{4, -0.5F}}}, {{}, {5, 6}}});
  EXPECT_THAT(result.samples, ElementsAre(FieldsAre(kNoToken, testing::IsNan(), 1), FieldsAre(2, -INFINITY, 3)));
  EXPECT_THAT(result.alternatives, ElementsAre(IsEmpty(), ElementsAre(FieldsAre(4, -0.5F))));
  EXPECT_THAT(result.drafts, ElementsAre(IsEmpty(), ElementsAre(5, 6)));
}

TEST(RankMessages, AReportArrivesWhole) {
  EXPECT_THAT(
      sent_as_reply(RankReport{"GPU \xff", 1ULL << 40, 2, 3, 4, 5, 6, 7, {8}, {9}, {"gemv"}, 10}),
      FieldsAre("GPU \xff", 1ULL << 40, 2, 3, 4, 5, 6, 7, ElementsAre(8), ElementsAre(9), ElementsAre("gemv"), 10));
}

TEST(RankMessages, AParkingOrderArrivesWhole) {
  const ParkedKey key{true, 1, {2, 0, 255}};
  EXPECT_THAT(
      sent_as_command(ParkingOrder{ParkingOrder::Kind::kRead, {{key, {3, 4}, 5}}, 6, 1ULL << 40, {{7, 8}}, {{9, 10}}}),
      FieldsAre(ParkingOrder::Kind::kRead, ElementsAre(FieldsAre(key, ElementsAre(3, 4), 5)), 6, 1ULL << 40,
                ElementsAre(FieldsAre(7, 8)), ElementsAre(FieldsAre(9, 10))));
  EXPECT_THAT(sent_as_reply(std::vector<EndedJob>{{0, false}, {1, true}}),
              ElementsAre(FieldsAre(0, false), FieldsAre(1, true)));
}

TEST(RankMessages, OneThatIsCutShortIsAFailure) {
  Message message = encode_command(Step{.pages = {1, 2, 3}});
  message.pop_back();
  EXPECT_THAT(message_of<Failure>([&] { decode_command(message); }), HasSubstr("no valid volley.engine.Command"));
  EXPECT_THAT(message_of<Failure>([] { decode_command({}); }), HasSubstr("is empty"));
}

}  // namespace
}  // namespace volley
