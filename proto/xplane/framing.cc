#include "proto/xplane/framing.h"

#include "absl/strings/str_cat.h"

namespace planetrace {

uint32_t CrcOf(const FramePrefix& prefix, absl::string_view header) {
  const uint32_t sizes[] = {prefix.header_size, prefix.chunk_size};
  return Crc32(header, Crc32({reinterpret_cast<const char*>(sizes), sizeof sizes}));
}

std::string FrameOf(const v1::FrameHeader& header, absl::string_view content) {
  const std::string header_bytes = header.SerializeAsString();
  FramePrefix prefix{.header_size = static_cast<uint32_t>(header_bytes.size()),
                     .chunk_size = static_cast<uint32_t>(content.size())};
  kFrameMagic.copy(prefix.magic, sizeof prefix.magic);
  prefix.crc = CrcOf(prefix, header_bytes);
  return absl::StrCat(absl::string_view(reinterpret_cast<const char*>(&prefix), sizeof prefix),
                      header_bytes, content);
}

}  // namespace planetrace
