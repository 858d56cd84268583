#include <cuda_occupancy.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "proto/xplane/op_name.h"
#include "server/convert/cupti_clock.h"
#include "server/convert/gpu_details.h"
#include "server/convert/launch_cause.h"
#include "server/convert/unseen_work.h"

namespace planetrace {
namespace {

TEST(Occupancy, AgreesWithNvidiasCalculator) {
  const abi::GpuDevice devices[] = {{.compute_major = 7,
                                     .compute_minor = 5,
                                     .max_warps = 32,
                                     .max_blocks = 16,
                                     .max_shared_bytes = 64 << 10},
                                    {.compute_major = 8,
                                     .compute_minor = 0,
                                     .max_warps = 64,
                                     .max_blocks = 32,
                                     .max_shared_bytes = 164 << 10},
                                    {.compute_major = 8,
                                     .compute_minor = 9,
                                     .max_warps = 48,
                                     .max_blocks = 24,
                                     .max_shared_bytes = 100 << 10},
                                    {.compute_major = 9,
                                     .compute_minor = 0,
                                     .max_warps = 64,
                                     .max_blocks = 32,
                                     .max_shared_bytes = 228 << 10}};
  std::mt19937 random(1);
  for (abi::GpuDevice device : devices) {
    device.max_registers = 65536;
    cudaOccDeviceProp card;
    card.computeMajor = static_cast<int>(device.compute_major);
    card.computeMinor = static_cast<int>(device.compute_minor);
    card.maxThreadsPerBlock = 1024;
    card.maxThreadsPerMultiprocessor = static_cast<int>(device.max_warps * 32);
    card.regsPerBlock = card.regsPerMultiprocessor = 65536;
    card.warpSize = 32;
    card.numSms = 1;
    card.sharedMemPerBlock = 48 << 10;
    card.sharedMemPerMultiprocessor = device.max_shared_bytes;
    card.reservedSharedMemPerBlock = device.compute_major >= 8 ? 1024 : 0;
    card.sharedMemPerBlockOptin = device.max_shared_bytes - card.reservedSharedMemPerBlock;
    for (int i = 0; i < 2000; ++i) {
      const auto below = [&](uint32_t limit) { return static_cast<uint32_t>(random() % limit); };
      const abi::GpuActivity kernel{.registers = 1 + below(255),
                                    .static_shared = below(2) * below(16 << 10),
                                    .dynamic_shared = below(2) * below(32 << 10),
                                    .block = {1 + below(1024), 1, 1}};
      cudaOccFuncAttributes function;
      function.maxThreadsPerBlock = 1024;
      function.numRegs = static_cast<int>(kernel.registers);
      function.sharedSizeBytes = kernel.static_shared;
      const cudaOccDeviceState state;
      cudaOccResult result{};
      ASSERT_EQ(cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &function, &state,
                                                        static_cast<int>(kernel.block[0]),
                                                        kernel.dynamic_shared),
                CUDA_OCC_SUCCESS);
      const uint32_t warps = (kernel.block[0] + 31) / 32 * result.activeBlocksPerMultiprocessor;
      ASSERT_DOUBLE_EQ(TheoreticalOccupancy(kernel, device), 100.0 * warps / device.max_warps)
          << DetailsOf(kernel, device) << " on " << device.compute_major;
    }
  }
}

TEST(Demangle, LeavesWhatIsNotMangled) {
  EXPECT_EQ(Demangle("_Z4gemmPf"), "gemm(float*)");
  EXPECT_EQ(Demangle("f"), "f");
  EXPECT_EQ(Demangle("_Znonsense"), "_Znonsense");
}

TEST(OwnOp, IsTheKernelsFunction) {
  const auto op = [](absl::string_view name) { return OwnOpOf(abi::GpuKind::kKernel, name, ""); };
  EXPECT_EQ(op("void at::native::reduce_kernel<512, 1, at::Op<float, (x)3> >(at::Op<float>)"),
            "reduce_kernel:reduce_kernel");
  EXPECT_EQ(op("void at::native::(anonymous namespace)::cunn_SoftMax<4>(float*)"),
            "cunn_SoftMax:cunn_softmax");
  EXPECT_EQ(op("std::enable_if<true, void>::type internal::gemvx::kernel<int>(int)"),
            "kernel:kernel");
  EXPECT_EQ(op("triton_poi_fused_add_12"), "triton_poi_fused_add_12:triton_poi_fused_add");
  EXPECT_EQ(OwnOpOf(abi::GpuKind::kCopy, "MemcpyHToD", "a:b"), "MemcpyHToD");
  EXPECT_EQ(OwnOpOf(abi::GpuKind::kMemset, "Memset", "a/b:b"), "a/b/Memset:memset");
}

TEST(OwnOp, IsAlwaysInAFormThatXProfKnows) {
  constexpr absl::string_view kLetters = "aZ_9 :<>(),*./";
  std::mt19937 random(1);
  for (int i = 0; i < 20'000; ++i) {
    std::string name(random() % 16, ' ');
    for (char& letter : name) letter = kLetters[random() % kLetters.size()];
    const std::string op = OwnOpOf(abi::GpuKind::kKernel, name, "");
    ASSERT_NE(ParseOpName(op).kind, OpKind::kUnknown) << name << " gave " << op;
  }
}

// Two streams run random kernels in order, one of them behind a backlog or not. The records come
// shuffled.
TEST(UnseenWork, EndsWhereTheBacklogDoes) {
  struct Kernel {
    uint32_t stream;
    int64_t launched_ns;
    Span span;
  };
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    const int64_t backlog_ns = round % 2 * static_cast<int64_t>(100 + random() % 900) * kNsPerMs;
    std::vector<Kernel> kernels = {{9, 0, {1, kNsPerMs}}};
    int64_t idle_at_ns = backlog_ns;
    for (int64_t i = 0, count = round < 4 ? 40'000 : 100; i < count; ++i) {
      const int64_t start_ns = std::max(idle_at_ns, i * kNsPerMs);
      idle_at_ns = start_ns + static_cast<int64_t>(1 + random() % 30) * kNsPerMs;
      kernels.push_back({7, i * kNsPerMs, {start_ns, idle_at_ns}});
    }
    // This stream's first kernel waits too, but for traced work.
    kernels.push_back({8, backlog_ns, {kernels[90].span.end_ns, kernels[90].span.end_ns + 5}});
    std::shuffle(kernels.begin(), kernels.end(), random);
    UnseenWork unseen;
    for (const Kernel& kernel : kernels) {
      unseen.Add({.stream = kernel.stream, .kind = abi::GpuKind::kKernel}, "k", kernel.span,
                 kernel.launched_ns);
    }
    const std::optional<UnseenWork::Backlog> found = unseen.Find();
    ASSERT_EQ(found ? found->end_ns : 0, backlog_ns);
    ASSERT_EQ(found ? found->stream : 7, 7);
  }
}

constexpr int64_t kEpochNs = 1'800'000'000'000'000'000;
constexpr int64_t kSecondNs = 1'000'000'000;
constexpr int64_t kNowNs = kEpochNs + 10 * kSecondNs;
constexpr TickScale kTwoGigahertz{uint64_t{1} << 50, kEpochNs, 0.5, 0.5};

uint64_t TicksAt(int64_t ns) { return kTwoGigahertz.bend_ticks + 2 * ns; }

TEST(CuptiClock, FollowsASlewAndAStepBack) {
  CuptiClock clock(kTwoGigahertz, kEpochNs);
  EXPECT_FALSE(clock.AddPair(TicksAt(0), kEpochNs));
  EXPECT_FALSE(clock.AddPair(TicksAt(kSecondNs), kEpochNs + kSecondNs + 100'000));
  EXPECT_TRUE(clock.AddPair(TicksAt(2 * kSecondNs), kEpochNs - 60 * kSecondNs));
  const int64_t slewed = kEpochNs + kSecondNs / 2 + 50'000;
  EXPECT_EQ(clock.Convert(slewed, slewed + 7, kNowNs)->start_ns, kEpochNs + kSecondNs / 2);
  const int64_t stepped = kEpochNs - 59 * kSecondNs;
  EXPECT_EQ(clock.Convert(stepped, stepped + 7, kNowNs)->end_ns, kEpochNs + 3 * kSecondNs + 7);
}

TEST(CuptiClock, RecognisesTheCounterAndRefusesNonsense) {
  CuptiClock clock(kTwoGigahertz, kEpochNs);
  clock.AddPair(TicksAt(0), TicksAt(0) + 40);
  const auto span = clock.Convert(TicksAt(1000), TicksAt(1500), kNowNs);
  EXPECT_EQ(span->start_ns, kEpochNs + 1000);
  EXPECT_EQ(span->end_ns, kEpochNs + 1500);
  EXPECT_FALSE(clock.Convert(12345, 12346, kNowNs));
  EXPECT_FALSE(clock.Convert(~uint64_t{0} / 3, 1, kNowNs));
}

std::string CauseAt(LaunchCause& cause, uint32_t thread, int64_t time_ns) {
  if (!cause.Find(thread, time_ns)) return "forgotten";
  std::string text;
  for (const auto& [key, value] : cause.stats())
    absl::StrAppend(&text, key, "=", value.ToString(), ";");
  return text + cause.op();
}

TEST(ScopeHistory, ScopesOfTwoSourcesNeedNotNest) {
  ScopeHistory history(testing::TempDir());
  history.Open({LineKind::kScopes, 1, "a", {{"k", StatValue::Int(1)}}}, 1, 10, false);
  history.Open({LineKind::kTorch, 1, "aten::mm", {{"k", StatValue::Int(2)}}}, 2, 20, false);
  history.Close(1, 1, 30);
  history.Close(1, 2, 40);
  LaunchCause cause(history, {});
  EXPECT_EQ(CauseAt(cause, 1, 5), "");
  EXPECT_EQ(CauseAt(cause, 1, 15), "level 0=a;k=1;a:a");
  EXPECT_EQ(CauseAt(cause, 1, 25), "level 0=a;k=2;level 1=aten::mm;aten/mm:mm");
  EXPECT_EQ(CauseAt(cause, 1, 35), "level 0=aten::mm;k=2;aten/mm:mm");
  EXPECT_EQ(CauseAt(cause, 1, 45), "");
  EXPECT_EQ(CauseAt(cause, 2, 25), "");
}

TEST(ScopeHistory, ACollectiveThatIsReportedLateKeepsItsPlace) {
  ScopeHistory history(testing::TempDir());
  for (const int64_t from_ns : {30, 10, 20}) {
    history.AddCollective({LineKind::kNccl, 1, "AllReduce", {{"from", StatValue::Int(from_ns)}}},
                          from_ns, std::nullopt);
  }
  LaunchCause cause(history, {});
  for (const int64_t from_ns : {10, 20, 30}) {
    ASSERT_TRUE(cause.Find(1, from_ns + 5, "ncclDevKernel_AllReduce_Sum"));
    EXPECT_EQ(cause.stats().at(0).value.AsInt(), from_ns);
  }
}

TEST(LaunchCause, ACompiledRegionIsNoOperator) {
  ScopeHistory history(testing::TempDir());
  history.Open({LineKind::kTorch, 1, "Torch-Compiled Region: 0/0"}, 1, 10, false);
  history.Open({LineKind::kTorch, 1, "aten::mm"}, 2, 20, false);
  LaunchCause cause(history, {});
  cause.Find(1, 15);
  EXPECT_TRUE(cause.is_compiled_region());
  cause.Find(1, 25);
  EXPECT_FALSE(cause.is_compiled_region());
  EXPECT_EQ(cause.op(), "aten/mm:mm");
}

void OpenAndCloseMany(ScopeHistory& history, int count) {
  for (int i = 1; i <= count; ++i) {
    const std::string name = absl::StrCat("s", i);
    history.Open({LineKind::kScopes, 1, name}, 0, 10 * i, false);
    history.Close(1, 0, 10 * i + 5);
  }
}

TEST(ScopeHistory, ReadsBackWhatItSpilled) {
  ScopeHistory history(testing::TempDir(), 64 << 10);
  OpenAndCloseMany(history, 20'000);
  history.EndThread(1);
  LaunchCause cause(history, {});
  for (int i = 20'000; i > 0; i -= 37) {
    ASSERT_EQ(CauseAt(cause, 1, 10 * i + 2), absl::StrCat("level 0=s", i, ";s", i, ":s", i));
    ASSERT_EQ(CauseAt(cause, 1, 10 * i + 7), "");
  }
}

TEST(ScopeHistory, AScopeThatStaysOpenOutlastsTheLog) {
  ScopeHistory history(testing::TempDir(), 64 << 10, /*log_bytes=*/256 << 10);
  history.Open({LineKind::kScopes, 1, "epoch", {{"step_num", StatValue::Int(3)}}}, 7, 1, true);
  history.Open({LineKind::kScopes, 2, "idle"}, 0, 2, false);
  OpenAndCloseMany(history, 20'000);
  LaunchCause cause(history, {});
  EXPECT_EQ(CauseAt(cause, 1, 12), "forgotten");
  EXPECT_EQ(CauseAt(cause, 1, 200'002), "step_num=3;level 0=epoch;level 1=s20000;s20000:s20000");
  EXPECT_EQ(CauseAt(cause, 2, 200'002), "step_num=3;level 0=idle;idle:idle");
}

TEST(ScopeHistory, SaysSoWhenTheDiskTookNothing) {
  ScopeHistory history("/no/such/folder", 64 << 10);
  OpenAndCloseMany(history, 20'000);
  LaunchCause cause(history, {});
  EXPECT_EQ(CauseAt(cause, 1, 12), "forgotten");
  EXPECT_EQ(CauseAt(cause, 1, 200'002), "level 0=s20000;s20000:s20000");
}

}  // namespace
}  // namespace planetrace
