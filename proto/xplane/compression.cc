#include "proto/xplane/compression.h"

#include <zstd.h>

#include <memory>

#include "absl/strings/str_cat.h"
#include "proto/base/units.h"
#include "proto/xplane/chunk_codec.h"
#include "proto/xplane/varint_reader.h"

namespace planetrace {
namespace {

constexpr int kZstdLevel = 1;

}  // namespace

absl::Status ChunkTooLarge() {
  return absl::OutOfRangeError("a chunk is past the limit of " + FormatBytes(kMaxChunkBytes));
}

absl::StatusOr<std::string> Compress(absl::string_view plain) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  &ZSTD_freeCCtx);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, kZstdLevel);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  std::string packed(ZSTD_compressBound(plain.size()), '\0');
  const size_t size =
      ZSTD_compress2(context.get(), packed.data(), packed.size(), plain.data(), plain.size());
  if (ZSTD_isError(size) != 0) return absl::InternalError(ZSTD_getErrorName(size));
  if (size > kMaxChunkBytes) return ChunkTooLarge();
  packed.resize(size);
  return packed;
}

absl::StatusOr<std::string> Decompress(absl::string_view packed) {
  const uint64_t size = ZSTD_getFrameContentSize(packed.data(), packed.size());
  if (size >= ZSTD_CONTENTSIZE_ERROR) return MalformedChunk("it is not zstd data");
  if (size > kMaxChunkBytes) return ChunkTooLarge();
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                                  &ZSTD_freeDCtx);
  std::string plain;
  plain.reserve(size + VarintReader::kPadding);  // DecodeChunk appends that.
  plain.resize(size);
  const size_t result =
      ZSTD_decompressDCtx(context.get(), plain.data(), size, packed.data(), packed.size());
  if (ZSTD_isError(result) != 0) return MalformedChunk(ZSTD_getErrorName(result));
  return plain;
}

absl::Status MalformedChunk(absl::string_view what) {
  return absl::DataLossError(absl::StrCat("malformed chunk: ", what));
}

}  // namespace planetrace
