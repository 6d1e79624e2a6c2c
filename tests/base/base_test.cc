#include <gmock/gmock.h>

#include <array>
#include <atomic>
#include <cmath>
#include <thread>
#include <vector>

#include "base/bytes.h"
#include "base/carver.h"
#include "base/deadline.h"
#include "base/file.h"
#include "base/half.h"
#include "base/shared_tasks.h"
#include "tests/support/errors.h"
#include "tests/support/temporary_folder.h"

namespace volley {
namespace {

using testing::HasSubstr;

TEST(Bytes, ReadsSizesAsPeopleTypeThem) {
  EXPECT_EQ(parse_bytes("12GiB"), 12 * kGiB);
  EXPECT_EQ(parse_bytes(" 1.5 gib "), 1536 * kMiB);
  EXPECT_EQ(parse_bytes("128GB"), 128'000'000'000U);
  EXPECT_EQ(parse_bytes("4096"), 4096U);
  for (const char* text : {"", "GiB", "-1", "12G", "nan", "1e30", "1,5GiB"}) {
    EXPECT_THROW(parse_bytes(text), BadInput) << text;
  }
  EXPECT_EQ(format_bytes(1536 * kMiB), "1.50 GiB");
}

TEST(Half, RoundsEveryMidpointToEven) {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const Half low{bits};
    const Half high{static_cast<uint16_t>(bits + 1)};
    const float middle = (to_float(low) + to_float(high)) / 2;
    ASSERT_EQ(to_half(to_float(low)), low);
    ASSERT_EQ(to_half(middle), bits % 2 == 0 ? low : high);
    ASSERT_EQ(to_half(std::nextafter(middle, 0.0F)), low);
    ASSERT_EQ(to_half(-std::nextafter(middle, 1e6F)).bits, high.bits | 0x8000);
  }
  EXPECT_EQ(to_float(Half{0x7BFF}), kHalfMax);
  EXPECT_EQ(to_float(Half{1}), 0x1p-24F);
  EXPECT_TRUE(std::isinf(round_to_half(65520)));
  EXPECT_TRUE(std::isnan(round_to_half(NAN)));
}

TEST(Carver, CountsWhatItWouldCutAndStopsAtTheEnd) {
  alignas(Carver::kAlignment) std::array<std::byte, 768> memory{};
  Carver counting;
  Carver real(memory);
  for (Carver* carver : {&counting, &real}) carver->take<float>(65);
  EXPECT_EQ(counting.used(), 512U);
  EXPECT_EQ(real.take<std::byte>(1).data(), memory.data() + 512);
  EXPECT_THROW(real.take<std::byte>(1), Failure);
}

TEST(Deadline, NamesWhatNeverCame) {
  const auto wait = [] { wait_until([] { return false; }, Seconds(0.01), "rank 3"); };
  EXPECT_THAT(message_of<Failure>(wait), HasSubstr("waiting for rank 3"));
}

TEST(SharedTasks, RunEachOnceWithTheCallerAsThreadZero) {
  const std::thread::id caller = std::this_thread::get_id();
  std::vector<std::atomic<int>> runs(1000);
  share_tasks(runs.size(), 4, [&](size_t task, int thread) {
    EXPECT_LT(thread, 4);
    EXPECT_EQ(thread == 0, std::this_thread::get_id() == caller);
    ++runs[task];
  });
  for (const std::atomic<int>& count : runs) EXPECT_EQ(count, 1);
}

TEST(SharedTasks, StopAtAnErrorOfAnyThread) {
  for (const int failing : {0, 1}) {
    const auto fail = [&](size_t /*task*/, int thread) {
      if (thread == failing) throw Failure("thread {}", thread);
    };
    // Without the stop, the other thread would never end.
    EXPECT_EQ(message_of<Failure>([&] { share_tasks(SIZE_MAX / 2, 2, fail); }), "thread " + std::to_string(failing));
  }
}

TEST(File, NamesWhatCannotBeRead) {
  const TemporaryFolder folder;
  const auto file = folder.write("five", "12345");
  EXPECT_EQ(read_file(file, 5), "12345");
  EXPECT_THAT(message_of<BadInput>([&] { read_file(file, 4); }), HasSubstr("five is larger than"));
  EXPECT_THAT(message_of<BadInput>([&] { read_file(folder.path(), 4); }), HasSubstr("Is a directory"));
  EXPECT_THAT(message_of<BadInput>([&] { read_file(folder.path() / "absent", 4); }), HasSubstr("absent: No such file"));
}

TEST(File, NamesTheLineOfATextThatIsNotUtf8) {
  const TemporaryFolder folder;
  EXPECT_EQ(read_text_file(folder.write("good", "# Büro\n"), kKiB), "# Büro\n");
  const auto refusal = [&](const std::string& bytes) {
    return message_of<BadInput>([&] { read_text_file(folder.write("bad", bytes), kKiB); });
  };
  EXPECT_THAT(refusal("a\n# B\xFCro\n"), HasSubstr("bad, line 2: the byte 0xFC is not UTF-8"));
  EXPECT_THAT(refusal({"\xFF\xFE{\0}\0", 6}), HasSubstr("line 1: the byte 0xFF is not UTF-8; save the file as UTF-8"));
}

}  // namespace
}  // namespace volley
