#include "client/export/precision.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/analysis/kernel_kinds.h"
#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"

namespace planetrace {

bool ShowsHalfPrecision(absl::string_view text) {
  static const LazyRE2 kHalfPrecision = {
      // Types. "f16" must begin a word, since a hash in a generated name may hold it too.
      "(?i)half|float16|fp16|(^|[^a-z0-9])b?f16|float8|fp8|e4m3|e5m2"
      // cuBLAS and cuDNN name some kernels after the type's letter, or after the instruction.
      "|hgem[mv]|h884|h1688|h16816|nvjet_(sm\\d+_)?[htq]"
      // PyTorch joins tensors with a kernel that knows only the size of their type.
      "|OpaqueType<2u>"
      // FlashAttention has no kernels for 32 bits.
      "|flash_(fwd|bwd)"};
  return RE2::PartialMatch({text.data(), text.size()}, *kHalfPrecision);
}

int64_t PrecisionMarks::MarkOf(const std::string& name, absl::string_view shape,
                               XSpaceWriter::Plane& plane) {
  const bool xprof_can_tell =
      shape.empty() ? absl::StrContains(name, "half") || absl::StrContains(name, "fp16")
                    : absl::StrContains(shape, "half");
  if (xprof_can_tell || analysis::KindOfDeviceEvent(name) == analysis::DeviceWorkKind::kCopy ||
      !(ShowsHalfPrecision(name) || ShowsHalfPrecision(shape))) {
    return 0;
  }
  key_id_ = plane.StatId(stat::kTensorShapes);
  return plane.StatId(absl::StrCat(shape, shape.empty() ? "" : " ", "half precision"));
}

void PrecisionMarks::Mark(const std::string& name, int64_t type_id, const std::string* shape,
                          XSpaceWriter::Plane& plane, XEventEncoder& encoder) {
  constexpr size_t kMaxMarks = 1 << 14;
  if (marks_.size() >= kMaxMarks) marks_.clear();
  const auto [entry, is_new] =
      marks_.try_emplace({type_id, shape == nullptr ? 0 : absl::HashOf(*shape)});
  if (is_new) entry->second = MarkOf(name, shape == nullptr ? "" : *shape, plane);
  // Of two stats with one key, XProf reads the later.
  if (entry->second != 0) encoder.AddNumber(key_id_, StatKind::kRef, entry->second);
}

}  // namespace planetrace
