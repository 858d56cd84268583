// What agents in running jobs, and programs built against the header, rely on. Changing a number
// here breaks them. The shared memory's own offsets are pinned in tracer/abi/.
#include <gtest/gtest.h>

#include <type_traits>

#include "planetrace/scope.h"
#include "tracer/abi/gpu_records.h"
#include "tracer/abi/messages.h"

namespace planetrace {
namespace {

TEST(PublicAbi, StructsAndSignaturesStay) {
  EXPECT_EQ(sizeof(planetrace_arg), 24);
  EXPECT_EQ(offsetof(planetrace_arg, type), 8);
  EXPECT_EQ(offsetof(planetrace_arg, text_size), 12);
  EXPECT_EQ(offsetof(planetrace_arg, value), 16);
  EXPECT_EQ(sizeof(planetrace_site), 24);
  EXPECT_EQ(offsetof(planetrace_site, level), 8);
  EXPECT_EQ(offsetof(planetrace_site, cache), 16);
  using List = const planetrace_arg*;
  using Named = uint64_t(int, const char*, size_t, List, size_t);
  testing::StaticAssertTypeEq<decltype(planetrace_begin), uint64_t(planetrace_site*)>();
  testing::StaticAssertTypeEq<decltype(planetrace_begin_with),
                              uint64_t(planetrace_site*, List, size_t)>();
  testing::StaticAssertTypeEq<decltype(planetrace_begin_named), Named>();
  testing::StaticAssertTypeEq<decltype(planetrace_range_start), Named>();
  testing::StaticAssertTypeEq<decltype(planetrace_end_with), void(uint64_t, List, size_t)>();
  testing::StaticAssertTypeEq<decltype(planetrace_counter),
                              void(int, const char*, size_t, double)>();
}

TEST(PublicAbi, ArgumentTypesAreTheRecordsOwn) {
  const std::pair<int, abi::ArgType> types[] = {{PLANETRACE_ARG_INT, abi::ArgType::kInt},
                                                {PLANETRACE_ARG_UINT, abi::ArgType::kUint},
                                                {PLANETRACE_ARG_DOUBLE, abi::ArgType::kDouble},
                                                {PLANETRACE_ARG_TEXT, abi::ArgType::kText},
                                                {PLANETRACE_ARG_STEP, abi::ArgType::kStep},
                                                {PLANETRACE_ARG_FLOW_OUT, abi::ArgType::kFlowOut},
                                                {PLANETRACE_ARG_FLOW_IN, abi::ArgType::kFlowIn}};
  int number = 0;
  for (const auto& [in_header, in_record] : types) {
    EXPECT_EQ(in_header, ++number);
    EXPECT_EQ(static_cast<int>(in_record), number);
  }
}

TEST(PublicAbi, ANameThatIsBuiltEagerlyDoesNotCompile) {
  EXPECT_FALSE((std::is_constructible_v<Scope, std::string>));
  EXPECT_TRUE((std::is_constructible_v<Scope, const std::string&>));
  int built = 0;
  const Scope scope([&] { return std::to_string(++built); });
  int evaluated = 0;
  PLANETRACE_DYNAMIC_SCOPE(std::to_string(++built), {"n", ++evaluated});
  EXPECT_EQ(built, 0);
  EXPECT_EQ(evaluated, 0);
}

TEST(AgentAbi, NumbersStay) {
  const auto numbers = [](auto... values) { return std::vector<int>{static_cast<int>(values)...}; };
  using enum abi::RecordType;
  EXPECT_EQ(numbers(kBegin, kEnd, kGap, kWideBegin, kWideEnd, kInstant, kCounter, kRangeStart,
                    kRangeEnd, kThreadName, kStreamName, kCollective, kClockPair, kScopeToRange,
                    kApiCall, kGpuActivity, kGpuDevice, kGpuContext),
            numbers(1, 2, 3, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 32, 33, 34, 35));
  using enum abi::MessageType;
  EXPECT_EQ(numbers(kHello, kIdle, kRefuse, kPrepare, kPrepared, kStart, kStop, kStopped, kInspect,
                    kFindings, kMoreArguments),
            numbers(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
  using enum abi::Track;
  EXPECT_EQ(numbers(kScopes, kNvtx, kTorch, kPython, kSteps, kFirstNvtxDomain),
            numbers(0, 1, 2, 3, 4, 16));
}

TEST(AgentAbi, MessageBytesStay) {
  abi::Message message(abi::MessageType::kPrepare, 9);
  message.Add(abi::field::kLevel, 2);
  message.Add("text", std::string_view("a\0b=c", 5));
  message.Add("too long", std::string(abi::kMaxMessageBytes, 'x'));
  using std::string_literals::operator""s;
  EXPECT_EQ(std::string(static_cast<const char*>(message.data()), message.size()),
            "\4\0\0\0\1\0\0\0\11\0\0\0\0\0\0\0level=2\0text=a b=c\0"s);
  EXPECT_EQ(message.Text("text"), "a b=c");
  EXPECT_EQ(message.Number("text", -1), -1);
}

}  // namespace
}  // namespace planetrace
