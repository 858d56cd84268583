// Writes a session like that of a GPU training job with 8 ranks on each host, of any length.
// Usage: synthetic_session FOLDER EVENTS [HOSTS]
#include <cstdio>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "proto/xplane/vocabulary.h"
#include "tests/support/session_builder.h"

namespace planetrace {
namespace {

constexpr int kRanks = 8;
constexpr int kLayers = 50;
constexpr int kOpsPerLayer = 6;
constexpr int64_t kEventsPerStep = 1 + kLayers * (1 + 3 * kOpsPerLayer);

class SyntheticRank {
 public:
  SyntheticRank(SessionBuilder& session, int rank)
      : session_(session), gpu_(absl::StrCat(kGpuPlanePrefix, rank), rank), random_(rank) {
    session.AddProcess(1000 + rank, rank);
    gpu_.AddPlaneStat({stat::kGpuUuid, StatValue::Text(absl::StrCat("GPU-", rank))});
  }

  void Run(int64_t steps) {
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t start_ps = Tick();
      for (int layer = 0; layer < kLayers; ++layer) AddLayer(absl::StrCat("layer", layer), step);
      Add(host_, LineKind::kScopes, start_ps, Tick(), "train",
          {{stat::kIsRoot, StatValue::Int(1)}, {stat::kStepNumber, StatValue::Int(step)}});
    }
    session_.AddChunk(host_.Finish());
    session_.AddChunk(gpu_.Finish());
  }

 private:
  int64_t Tick() { return now_ps_ += static_cast<int64_t>(2000 + random_() % 4000) * 1000; }

  void Add(ChunkBuilder& plane, LineKind kind, int64_t start_ps, int64_t end_ps,
           absl::string_view name, const std::vector<NamedStat>& stats = {}) {
    const LineInfo line{7, kind, &plane == &gpu_ ? "Stream #7" : "main", SessionBuilder::kStartNs};
    plane.Add(plane.RunOf(line), start_ps, end_ps - start_ps, name, stats);
    if (plane.IsFull()) session_.AddChunk(plane.Finish());
  }

  void AddLayer(const std::string& layer, int64_t step) {
    constexpr const char* kOps[kOpsPerLayer] = {"aten::mm",  "aten::add",     "aten::gelu",
                                                "aten::bmm", "aten::softmax", "aten::layer_norm"};
    const int64_t layer_ps = Tick();
    for (const char* op : kOps) {
      const int64_t op_ps = Tick();
      const int64_t launch_ps = Tick();
      const NamedStat id{stat::kCorrelationId, StatValue::Int(++launches_)};
      Add(host_, LineKind::kCudaApi, launch_ps, Tick(), "cudaLaunchKernel", {id});
      const int64_t kernel_ps = Tick();
      Add(host_, LineKind::kTorch, op_ps, kernel_ps, op,
          {{stat::kSequenceNumber, StatValue::Int(launches_)}});
      Add(gpu_, LineKind::kStream, kernel_ps, Tick(), absl::StrCat("kernel_of_", op + 6),
          {id,
           {stat::kContextId, StatValue::Text("$$1")},
           {stat::kKernelDetails, StatValue::Text("regs:32 static_shared:0 dynamic_shared:0 "
                                                  "grid:108,1,1 block:128,1,1 occ_pct:100")},
           {"level 0", StatValue::Text("train")},
           {"level 1", StatValue::Text(layer)},
           {"level 2", StatValue::Text(op)},
           {stat::kTfOp, StatValue::Text(absl::StrCat("aten/", op + 6, ":", op + 6))},
           {stat::kStepNumber, StatValue::Int(step)}});
    }
    Add(host_, LineKind::kScopes, layer_ps, Tick(), layer);
  }

  SessionBuilder& session_;
  ChunkBuilder host_{kHostPlane};
  ChunkBuilder gpu_;
  std::mt19937 random_;
  int64_t now_ps_ = 0;
  int64_t launches_ = 0;
};

absl::Status WriteSyntheticSession(const char* folder, int64_t events, int hosts) {
  SessionBuilder session;
  for (int rank = 0; rank < hosts * kRanks; ++rank) {
    if (rank % kRanks == 0) session.AddHost(absl::StrCat("node", rank / kRanks));
    SyntheticRank(session, rank).Run(events / hosts / kRanks / kEventsPerStep + 1);
  }
  return session.Open().SaveAs(folder);
}

}  // namespace
}  // namespace planetrace

int main(int argc, char** argv) {
  int64_t events = 0;
  int hosts = 1;
  const bool is_valid = (argc == 3 || (argc == 4 && absl::SimpleAtoi(argv[3], &hosts))) &&
                        absl::SimpleAtoi(argv[2], &events) && hosts > 0;
  const absl::Status status = is_valid ? planetrace::WriteSyntheticSession(argv[1], events, hosts)
                                       : absl::InvalidArgumentError("usage: FOLDER EVENTS [HOSTS]");
  if (!status.ok()) fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
