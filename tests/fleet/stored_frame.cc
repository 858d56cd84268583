#include "tests/fleet/stored_frame.h"

#include <google/protobuf/unknown_field_set.h>
#include <zstd.h>

#include <memory>

#include "proto/base/status.h"
#include "proto/xplane/compression.h"
#include "proto/xplane/framing.h"
#include "proto/xplane/sample.h"
#include "server/convert/slice.h"

namespace planetrace::fleet {
namespace {

// RFC 8878 has zstd's layout.
constexpr size_t kBareZstdHeaderBytes = 6;  // The magic number, the descriptor and the window.
constexpr uint8_t kOneSegmentWithFourByteSize = 0xa0;
constexpr int kBlockSizeShift = 3;  // The bits below it are 0 for a raw block that is not the last.

std::string LittleEndian(uint64_t value, size_t bytes) {
  return {reinterpret_cast<const char*>(&value), bytes};
}

absl::StatusOr<std::string> CompressedBlocksOf(const std::string& plain) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  &ZSTD_freeCCtx);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_contentSizeFlag, 0);
  std::string packed(ZSTD_compressBound(plain.size()), '\0');
  const size_t size =
      ZSTD_compress2(context.get(), packed.data(), packed.size(), plain.data(), plain.size());
  if (ZSTD_isError(size) != 0) return absl::InternalError(ZSTD_getErrorName(size));
  return packed.substr(kBareZstdHeaderBytes, size - kBareZstdHeaderBytes);
}

}  // namespace

absl::StatusOr<StoredFrame> StoredFrame::Of(const Chunk& chunk, uint32_t process_id) {
  StoredFrame stored;
  if (HoldsSamples(chunk)) stored.samples_ = CountSamples(chunk);
  ASSIGN_OR_RETURN(const std::string frame,
                   EncodeFrame(chunk, process_id, HoldsSamples(chunk) ? 0 : chunk.RowCount()));
  FramePrefix prefix{};
  frame.copy(reinterpret_cast<char*>(&prefix), sizeof prefix);
  stored.header_.ParseFromString(frame.substr(sizeof prefix, prefix.header_size));
  ASSIGN_OR_RETURN(std::string plain,
                   Decompress(absl::string_view(frame).substr(sizeof prefix + prefix.header_size)));

  // As unknown fields, the columns stay packed.
  google::protobuf::UnknownFieldSet fields;
  google::protobuf::UnknownFieldSet runs;
  fields.ParseFromString(plain);
  for (int i = 0; i < fields.field_count(); ++i) {
    if (fields.field(i).number() == v1::EncodedChunk::kRunsFieldNumber) {
      runs.AddField(fields.field(i));
    }
  }
  fields.DeleteByNumber(v1::EncodedChunk::kRunsFieldNumber);
  runs.SerializeToString(&stored.runs_);
  fields.SerializeToString(&plain);
  stored.plain_size_ = plain.size();
  ASSIGN_OR_RETURN(stored.blocks_, CompressedBlocksOf(plain));
  return stored;
}

std::string StoredFrame::Shifted(int64_t shift_ns) const {
  thread_local v1::EncodedChunk only_runs;
  only_runs.ParseFromString(runs_);
  for (auto& run : *only_runs.mutable_runs()) run.set_timestamp_ns(run.timestamp_ns() + shift_ns);
  const std::string runs = only_runs.SerializeAsString();
  const std::string chunk =
      absl::StrCat(LittleEndian(ZSTD_MAGICNUMBER, 4), LittleEndian(kOneSegmentWithFourByteSize, 1),
                   LittleEndian(runs.size() + plain_size_, 4),
                   LittleEndian(runs.size() << kBlockSizeShift, 3), runs, blocks_);

  v1::FrameHeader shifted = header_;
  shifted.set_start_ns(header_.start_ns() + shift_ns);
  shifted.set_end_ns(header_.end_ns() + shift_ns);
  return FrameOf(shifted, chunk);
}

absl::StatusOr<StoredFrame> StoredFrame::CutTo(Window window) const {
  ASSIGN_OR_RETURN(const Chunk chunk, DecodeFrame(Shifted(0)));
  return Of(Slice{{}, window}.CopyFrom(chunk), header_.process_id());
}

}  // namespace planetrace::fleet
