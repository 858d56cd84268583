// Replays CUPTI buffers that tests/gpu/ saved through the agent's decoder: each tests/data/*.rec,
// and one that is recorded from the stand-in now.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "server/agents/shared_buffer.h"
#include "tests/fakes/cupti_recording.h"
#include "tracer/abi/gpu_records.h"
#include "tracer/agent/writer.h"
#include "tracer/cuda/activity_decoder.h"
#include "tracer/cuda/cupti_library.h"

namespace planetrace {
namespace {

const fakes::RecordedBuffer* replayed;

// Steps from record to record as the recorded CUPTI did.
CUptiResult NextRecordedRecord(uint8_t* buffer, size_t /*size*/, CUpti_Activity** record) {
  const std::vector<uint32_t>& offsets = replayed->record_offsets;
  const auto next = *record == nullptr
                        ? offsets.begin()
                        : std::upper_bound(offsets.begin(), offsets.end(),
                                           reinterpret_cast<uint8_t*>(*record) - buffer);
  if (next == offsets.end()) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(buffer + *next);
  return CUPTI_SUCCESS;
}

std::map<std::string, int> KernelsIn(const std::string& path) {
  const auto shared = *SharedBuffer::Create(abi::kMaxBufferBytes, abi::ClockKind::kCounter);
  agent::Region* region = agent::Region::Map(shared->TakeFd().get(), {});
  agent::OpenRegion(*region);
  agent::cupti.cuptiActivityGetNextRecord = NextRecordedRecord;
  agent::cupti.cuptiGetCallbackName = [](auto, auto, auto) { return CUPTI_ERROR_UNKNOWN; };
  fakes::CuptiRecording recording = fakes::LoadCuptiRecording(path).value();
  for (fakes::RecordedBuffer& buffer : recording.buffers) {
    replayed = &buffer;
    agent::DecodeActivityBuffer(buffer.bytes.data(), buffer.bytes.size());
  }
  agent::CloseRegion(*region);

  std::map<std::string, int> kernels;
  const auto count = [&](const SharedBuffer::Piece& piece) {
    for (size_t at = 0; at < piece.records.size();) {
      const auto& work = *reinterpret_cast<const abi::GpuActivity*>(piece.records.data() + at);
      at += work.head.value;
      if (work.head.type != abi::RecordType::kGpuActivity || work.kind != abi::GpuKind::kKernel) {
        continue;
      }
      EXPECT_GT(work.end_ns, work.head.ticks);
      ++kernels[&shared->untrusted_names()[work.name_id * abi::kNameAlignment + sizeof(uint32_t)]];
    }
    return absl::OkStatus();
  };
  EXPECT_TRUE(shared->Drain(count).ok());
  return kernels;
}

TEST(RecordedBuffers, HoldTheKnownJobsKernels) {
  agent::InitializeWriters();
  const auto folder = *TemporaryFolder::Create();
  const std::string fakes = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "fakes";
  std::vector<std::string> paths = {folder.path() / "stand-in.rec"};
  const std::string record = "CUDA_INJECTION64_PATH='" + fakes + "/librecorder.so' " +
                             "RECORDER_CUPTI='" + fakes + "/cupti/libcupti.so.13' " +
                             "RECORDER_OUTPUT='" + paths[0] + "' '" + fakes + "/fake_cuda_job' " +
                             "init 'kernel _Z4TickPi 10' 'kernel _Z4NodePi 6' sync >/dev/null";
  ASSERT_EQ(system(record.c_str()), 0);
  for (const auto& entry : std::filesystem::directory_iterator(TEST_DATA)) {
    if (entry.path().extension() == ".rec") paths.push_back(entry.path());
  }
  for (const std::string& path : paths) {
    const std::map<std::string, int> known = {{"_Z4TickPi", 10}, {"_Z4NodePi", 6}};
    EXPECT_EQ(KernelsIn(path), known) << path;
  }
}

}  // namespace
}  // namespace planetrace
