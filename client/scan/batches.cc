#include "client/scan/batches.h"

#include <numeric>

#include "client/scan/in_order.h"

namespace planetrace::report {
namespace {

// Each thread holds a profile and its open chunks, which is about 50 MiB for a GPU job.
constexpr size_t kMaxScanThreads = 16;
// Every batch works out the meaning of its names anew, and has to be merged.
constexpr uint64_t kEnoughBatches = 4 * kMaxScanThreads;

// Some processes in a row. Either all have summaries, or none.
struct Batch {
  size_t first = 0;
  size_t count = 0;
  uint64_t bytes = 0;  // Of their chunks, as stored.
  bool is_of_summaries = false;
  std::unique_ptr<Profile> profile;  // These two are set from when it is read until it is merged.
  std::unique_ptr<Scanner> scanner;
};

std::vector<uint64_t> StoredBytesOf(const Session& session,
                                    std::span<const ProcessSource> sources) {
  absl::flat_hash_map<std::pair<int, uint32_t>, uint64_t> by_process;
  for (int host = 0; host < session.host_count(); ++host) {
    for (const FrameLocation& frame : session.stream(host).frames) {
      by_process[{host, frame.header.process_id()}] += frame.chunk_size;
    }
  }
  std::vector<uint64_t> bytes;
  bytes.reserve(sources.size());
  for (const ProcessSource& source : sources) {
    bytes.push_back(by_process[{source.host, source.record->id()}]);
  }
  return bytes;
}

bool ShareRank(const ProcessProfile& a, const ProcessProfile& b) {
  return a.rank == b.rank && a.rank != kNoRank;
}

// A rank stays together with its workers, since their time in the code counts as one.
std::vector<Batch> CutIntoBatches(const std::vector<ProcessProfile>& processes,
                                  const std::vector<uint64_t>& bytes, uint64_t batch_bytes) {
  std::vector<Batch> batches;
  for (size_t i = 0; i < processes.size(); ++i) {
    if (i == 0 || processes[i].is_summary != batches.back().is_of_summaries ||
        (batches.back().bytes >= batch_bytes && !ShareRank(processes[i - 1], processes[i]))) {
      batches.push_back({.first = i, .is_of_summaries = processes[i].is_summary});
    }
    ++batches.back().count;
    batches.back().bytes += bytes[i];
  }
  return batches;
}

void ScanBatch(std::span<const ProcessSource> sources, std::span<ProcessProfile> processes,
               Scanner& scanner) {
  for (size_t i = 0; i < processes.size(); ++i) {
    scanner.ScanProcess(sources[i].host, *sources[i].record, processes[i]);
    if (i + 1 == processes.size() || !ShareRank(processes[i], processes[i + 1])) {
      scanner.EndRank(processes[i].rank);
    }
  }
}

}  // namespace

void ReadInBatches(Session& session, Summaries& summaries, std::span<const ProcessSource> sources,
                   const Scanner::Options& options, const Parallelism& parallelism,
                   Profile& profile) {
  if (sources.empty()) return;
  const std::vector<uint64_t> bytes = StoredBytesOf(session, sources);
  const uint64_t all_bytes = std::accumulate(bytes.begin(), bytes.end(), uint64_t{0});
  std::vector<Batch> batches = CutIntoBatches(
      profile.processes, bytes, std::max(parallelism.min_batch_bytes, all_bytes / kEnoughBatches));
  const size_t threads = std::clamp<size_t>(parallelism.threads, 1, kMaxScanThreads);
  // A batch with well over one thread's share of the work would leave other threads idle.
  const auto options_of = [&](const Batch& batch) {
    Scanner::Options own = options;
    own.decodes_ahead = 2 * batch.bytes * threads >= 3 * all_bytes;
    return own;
  };
  const auto processes_of = [&](const Batch& batch) {
    return std::span(profile.processes).subspan(batch.first, batch.count);
  };

  // The first batch needs no merge: nothing else touches the whole until it is finished.
  Scanner whole(session, options_of(batches[0]), profile);
  const auto scan = [&](size_t i) {
    Batch& batch = batches[i];
    if (batch.is_of_summaries) return;
    if (i > 0) {
      batch.profile = std::make_unique<Profile>();
      batch.profile->skipped_ns = profile.skipped_ns;
      // What its processes take of the budget outlives the batch, so each batch gets only a share.
      batch.profile->step_budget.bytes /= std::ssize(batches);
      batch.scanner = std::make_unique<Scanner>(session, options_of(batch), *batch.profile);
    }
    ScanBatch(sources.subspan(batch.first), processes_of(batch), i > 0 ? *batch.scanner : whole);
  };
  const auto merge = [&](size_t i) {
    const Batch batch = std::move(batches[i]);
    if (batch.scanner != nullptr) whole.Merge(*batch.scanner, processes_of(batch));
    if (!batch.is_of_summaries) return;
    for (size_t at = batch.first; at < batch.first + batch.count; ++at) {
      summaries.Read(sources[at].host, sources[at].record->id(), profile.processes[at]);
    }
  };
  const int earlier_warnings = session.manifest().warnings_size();
  RunInOrder(batches.size(), threads, scan, merge);
  session.SortWarningsFrom(earlier_warnings);
  whole.Finish();
}

}  // namespace planetrace::report
