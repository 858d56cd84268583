#include "proto/xplane/op_name.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

const LazyRE2 kTensorFlowName = {"[A-Za-z0-9.][A-Za-z0-9_./>-]*"};
const LazyRE2 kTensorFlowType = {"[A-Z_][A-Za-z0-9_]*"};
const LazyRE2 kJaxType = {"[a-z_][a-z0-9_]*"};
// emit_nvtx appends ", seq = 5, op_id = 9" and the like.
const LazyRE2 kPyTorchOp = {R"(([a-z_][a-z0-9_]*::[A-Za-z_][\w.]*)(?:, \w+ = .*)?)"};
const LazyRE2 kLiteRtOp = {R"(([\w. -]+)@-?\d+/-?\d+)"};

bool Matches(absl::string_view text, const LazyRE2& pattern) {
  return RE2::FullMatch({text.data(), text.size()}, *pattern);
}

// The pattern's one group, or nothing.
absl::string_view Extract(absl::string_view text, const LazyRE2& pattern) {
  re2::StringPiece group;
  if (!RE2::FullMatch({text.data(), text.size()}, *pattern, &group)) return {};
  return {group.data(), group.size()};
}

absl::string_view After(absl::string_view text, char separator) {
  return text.substr(text.rfind(separator) + 1);
}

}  // namespace

OpName ParseOpName(absl::string_view full_name) {
  const size_t colon = full_name.find(':');
  if (colon == absl::string_view::npos) {
    for (const absl::string_view type : {"MemcpyHToD", "MemcpyDToH"}) {
      if (absl::StartsWithIgnoreCase(full_name, type)) return {OpKind::kCopy, full_name, type};
    }
    const absl::string_view type = Extract(full_name, kLiteRtOp);
    return {type.empty() ? OpKind::kUnknown : OpKind::kLiteRt, full_name, type};
  }
  const absl::string_view name = full_name.substr(0, colon);
  const absl::string_view type = full_name.substr(colon + 1);
  if (name == "Iterator") return {OpKind::kDataset, full_name, "Dataset"};
  if (Matches(name, kTensorFlowName) && Matches(type, kTensorFlowType)) {
    return {OpKind::kTensorFlow, name, type};
  }
  if (Matches(type, kJaxType)) return {OpKind::kJax, name, type};
  if (type.empty()) return {OpKind::kUnknown, name};
  const absl::string_view op = Extract(full_name, kPyTorchOp);
  return op.empty() ? OpName{OpKind::kUnknown, full_name} : OpName{OpKind::kPyTorch, op, op};
}

std::string OpName::DisplayName() const {
  if (kind == OpKind::kDataset) return absl::StrCat("Iterator::", After(name, ':'));
  return std::string(kind == OpKind::kUnknown ? absl::StripTrailingAsciiWhitespace(name) : type);
}

std::string OpName::ForXProf() const {
  if (kind == OpKind::kTensorFlow || kind == OpKind::kJax) return absl::StrCat(name, ":", type);
  if (kind == OpKind::kCopy || kind == OpKind::kDataset) return std::string(name);
  // Other ops are written in JAX's form. Of those that XProf knows it is the least strict: any
  // name, and a lower-case type.
  std::string plain_name = absl::StrJoin(absl::StrSplit(name, ':', absl::SkipEmpty()), "/");
  std::string plain_type = absl::AsciiStrToLower(After(type.empty() ? name : type, ':'));
  std::replace_if(
      plain_type.begin(), plain_type.end(), [](char c) { return !absl::ascii_isalnum(c); }, '_');
  if (plain_type.empty() || absl::ascii_isdigit(plain_type[0])) plain_type.insert(0, "_");
  return absl::StrCat(plain_name, ":", plain_type);
}

absl::string_view WithoutNumber(absl::string_view name) {
  const size_t mark = name.find_last_not_of("0123456789");
  const bool has_number = mark != absl::string_view::npos && mark > 0 && mark + 1 < name.size() &&
                          (name[mark] == '.' || name[mark] == '_');
  return has_number ? name.substr(0, mark) : name;
}

// Finds the last word before the parameter list that is outside all brackets. The parenthesis of
// "(anonymous namespace)" does not begin the parameter list.
absl::string_view FunctionOfKernel(absl::string_view demangled_name) {
  absl::string_view word = demangled_name;
  size_t start = 0;
  int depth = 0;
  for (size_t at = 0; at <= demangled_name.size(); ++at) {
    const char c = at < demangled_name.size() ? demangled_name[at] : ' ';
    if (!absl::StrContains(" :<>()", c)) continue;
    if (depth == 0 && at > start) word = demangled_name.substr(start, at - start);
    start = at + 1;
    if (c == '(' && depth == 0 && !absl::StartsWith(demangled_name.substr(at), "(anonymous")) break;
    if (c == '<' || c == '(') ++depth;
    if ((c == '>' || c == ')') && depth > 0) --depth;
  }
  return word;
}

absl::string_view ForwardOpOfGradient(absl::string_view name) {
  if (!absl::ConsumePrefix(&name, "gradients/")) return {};
  const size_t suffix = name.rfind("_grad/");
  return suffix == absl::string_view::npos ? absl::string_view() : name.substr(0, suffix);
}

}  // namespace planetrace
