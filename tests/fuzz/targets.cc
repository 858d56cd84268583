#include "tests/fuzz/targets.h"

#include <zstd.h>

#include <cstring>

#include "absl/strings/strip.h"
#include "client/discovery/host_list.h"
#include "proto/base/address.h"
#include "proto/base/contract.h"
#include "proto/base/text.h"
#include "proto/xplane/annotation.h"
#include "proto/xplane/chunk_codec.h"
#include "proto/xplane/op_name.h"
#include "server/agents/agent.h"
#include "server/agents/shared_buffer.h"
#include "server/convert/process_converter.h"
#include "server/convert/slice.h"
#include "tests/fuzz/import_targets.h"

namespace planetrace {
namespace {

void Require(bool holds) {
  if (!holds) abort();
}

void RequireRoundTrip(const Chunk& chunk) {
  const absl::StatusOr<std::string> encoded = EncodeChunk(chunk);
  Require(encoded.ok());
  const absl::StatusOr<Chunk> decoded = DecodeChunk(*encoded);
  Require(decoded.ok() && decoded->RowCount() == chunk.RowCount());
}

// Encodes each chunk whole, and as one subscriber gets it.
class RoundTripOutput : public PlaneOutput {
 public:
  static constexpr Selection kSelection{.level = 2,
                                        .tracers = Selection::kCupti | Selection::kTorch};

  void Deliver(ConvertedChunk converted) override {
    RequireRoundTrip(converted.chunk);
    const std::optional<Slice> slice = Slice::For(converted, kSelection, {1, 1'000'000});
    if (slice) RequireRoundTrip(slice->CopyFrom(converted.chunk));
  }
  void Count(Irregularity /*kind*/, Selection /*needs*/, std::optional<Span> /*span*/) override {}
};

// The first byte picks options. Records follow, and also serve as the name table.
void FuzzRecords(absl::string_view input) {
  if (input.empty()) return;
  const char options = input[0];
  input.remove_prefix(1);
  RoundTripOutput output;
  output.scale.earlier_ns_per_tick = output.scale.ns_per_tick = 1e-6;
  output.now_ns = 500'000;
  ProcessConverter converter(output, input, "");
  converter.SetSelections({&RoundTripOutput::kSelection, 1});
  if ((options & 1) != 0) converter.ExpectGpuWork();
  for (uint32_t pass = 0; pass < 2; ++pass) {
    converter.Add((options & 2) != 0 ? pass : 0, 7, input).IgnoreError();
    converter.EndRound();
    if ((options & 4) != 0) converter.Flush();
    if ((options & 8) != 0) converter.EndWriter(0);
    if ((options & 16) != 0) converter.ForgetNames(pass);
    if ((options & 32) != 0) output.Deliver(converter.OpenEvents());
  }
  converter.Finish(output.now_ns);
}

// Each five bytes set one field of one chunk's header; a round of draining follows every fourth.
void FuzzChunkHeaders(absl::string_view input) {
  constexpr abi::Layout kLayout(abi::kMinBufferBytes);
  const auto buffer = *SharedBuffer::Create(kLayout.total_bytes, abi::ClockKind::kCounter);
  for (size_t at = 0; at + 5 <= input.size(); at += 5) {
    const auto where = static_cast<uint8_t>(input[at]);
    auto* header =
        abi::Layout::ChunkHeadersOf(&buffer->untrusted_header()) + where % kLayout.chunks;
    memcpy(reinterpret_cast<char*>(header) + where / kLayout.chunks % 5 * 4, &input[at + 1], 4);
    if (at % 20 != 15) continue;
    const auto check = [](const SharedBuffer::Piece& piece) {
      Require(piece.records.size() <= abi::kLargeChunkBytes);
      return absl::OkStatus();
    };
    if (!buffer->Drain(check).ok()) return;
  }
}

void FuzzMessages(absl::string_view input) {
  abi::Message message;
  if (!message.SetReceivedSize(input.size())) return;
  memcpy(message.data(), input.data(), input.size());
  Agent agent(UniqueFd(), {}, 1, std::make_shared<ProcessTree>());
  if (!agent.Receive(message)) agent.Receive(abi::Message(abi::MessageType::kHello, 0));
  agent.Receive(message);
  v1::Process copy;
  Require(copy.ParseFromString(agent.Describe().SerializeAsString()) && copy.rank() >= kNoRank);
}

// The input is what zstd holds, since no mutation would get past its checksum.
void FuzzChunks(absl::string_view input) {
  DecodeChunk(input).IgnoreError();
  std::string compressed(ZSTD_compressBound(input.size()), '\0');
  compressed.resize(
      ZSTD_compress(compressed.data(), compressed.size(), input.data(), input.size(), 1));
  const absl::StatusOr<Chunk> chunk = DecodeChunk(compressed);
  if (!chunk.ok()) return;
  for (const Run& run : chunk->runs) {
    for (const Row& row : run.rows) {
      chunk->FindStat(row, chunk->types[row.type].name);
      chunk->ForEachStat(row, [](const NamedStat& stat) { stat.value.ToString(); });
    }
  }
  RequireRoundTrip(*chunk);
}

void FuzzAnnotations(absl::string_view input) {
  std::vector<NamedStat> stats;
  const absl::string_view name = ParseAnnotation(input, stats);
  Require(input.substr(0, name.size()) == name && stats.empty() == (name == input));
  const OpName op = ParseOpName(input);
  op.DisplayName();
  op.ForXProf();
  ForwardOpOfGradient(input);
  Require(ValidUtf8(ValidUtf8(input)) == ValidUtf8(input));
}

void FuzzHostLists(absl::string_view input) {
  HostList hosts(kDefaultPort);
  if (!hosts.AddFile(input, "hosts").ok()) return;
  const std::vector<std::string> addresses = hosts.Unique();
  Require(addresses.size() <= kMaxHosts);
  for (const std::string& address : addresses) {
    Require(ParseAddress(absl::StripPrefix(address, "xla://"), 1).ok());
  }
}

}  // namespace

const std::map<std::string, void (*)(absl::string_view)>& FuzzTargets() {
  static const std::map<std::string, void (*)(absl::string_view)> targets = {
      {"records", FuzzRecords},
      {"chunk-headers", FuzzChunkHeaders},
      {"messages", FuzzMessages},
      {"chunks", FuzzChunks},
      {"annotations", FuzzAnnotations},
      {"host-lists", FuzzHostLists},
      {"traces", FuzzTraces},
      {"xspaces", FuzzXSpaces},
      {"manifests", FuzzManifests},
      {"flight-dumps", FuzzFlightDumps},
      {"plain-json", FuzzPlainJson},
      {"nsight-rows", FuzzNsightRows},
      {"databases", FuzzDatabases},
      {"speedscope", FuzzSpeedscope},
      {"folded-stacks", FuzzFoldedStacks}};
  return targets;
}

}  // namespace planetrace
