#include "proto/analysis/code_origin.h"

#include "absl/strings/match.h"

namespace planetrace::analysis {

CodeOrigin OriginOfPythonFile(absl::string_view path) {
  if (absl::StrContains(path, "site-packages/") || absl::StrContains(path, "dist-packages/")) {
    return CodeOrigin::kPackage;
  }
  if (absl::StartsWith(path, "<frozen ") || absl::StrContains(path, "/lib/python3") ||
      absl::StrContains(path, "/lib64/python3")) {
    return CodeOrigin::kStandardLibrary;
  }
  return CodeOrigin::kJob;
}

}  // namespace planetrace::analysis
