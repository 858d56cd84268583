#include "proto/scan/compilations.h"

#include "absl/strings/strip.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::report {

CompilationList::CompilationList(Profile& profile, ProcessSigns& signs, const Interval& selected,
                                 size_t max_kept)
    : profile_(profile), signs_(signs), selected_(selected), max_kept_(max_kept) {
  using enum Compilation::Compiler;
  Names& names = profile.names;
  known_scopes_ = {{
      {names.Intern("_compile.compile_inner (dynamo_timed)"), kTorch},
      {names.Intern("_compile.<locals>.compile_inner (dynamo_timed)"), kTorch},
      {names.Intern("trace_to_jaxpr_dynamic"), kJax, Stage::kTracing},
      {names.Intern("lower_sharding_computation"), kJax, Stage::kLowering},
      {names.Intern("backend_compile"), kJax},
      {names.Intern("backend_compile_and_load"), kJax},
  }};
  const auto [first, last] = std::ranges::minmax(known_scopes_, {}, &KnownScope::name);
  first_name_ = first.name;
  name_range_ = last.name - first.name;
}

void CompilationList::AddPause(const DecodedEvent& pause) {
  Compilation part{pause};
  Stage stage = Stage::kMakingCode;
  pause.ForEachStat([&](const NamedStat& named) {
    const absl::string_view text = named.value.text;
    if (text.empty()) return;
    if (named.key == stat::kCompiledFunction) part.function = profile_.names.Intern(text);
    if (named.key == "reason") part.reason = profile_.names.Intern(text);
    if (named.key == stat::kCompiler && text == "JAX") part.compiler = Compilation::Compiler::kJax;
    if (named.key == "stage" && text == "tracing") stage = Stage::kTracing;
    if (named.key == "stage" && text == "lowering") stage = Stage::kLowering;
  });
  Add(part, stage, pause.Has(kCutField));
}

bool CompilationList::AddScope(const DecodedEvent& scope, NodeId parent) {
  const auto known = std::ranges::find(known_scopes_, scope.name, &KnownScope::name);
  if (known == known_scopes_.end()) return false;
  Compilation part{scope};
  part.compiler = known->compiler;
  if (part.compiler == Compilation::Compiler::kJax) part.function = JittedFunctionAround(parent);
  Add(part, known->stage, scope.Has(kCutField));
  return true;
}

NameId CompilationList::JittedFunctionAround(NodeId scope) {
  for (; scope != kRoot; scope = profile_.scopes[scope].parent) {
    absl::string_view name = profile_.names[profile_.scopes[scope].name];
    if (absl::ConsumePrefix(&name, "PjitFunction(") && absl::ConsumeSuffix(&name, ")")) {
      return profile_.names.Intern(name);
    }
  }
  return kNoName;
}

void CompilationList::Add(Compilation part, Stage stage, bool is_cut) {
  is_cut = is_cut || part.end_ps > selected_.end_ps;
  part.start_ps = std::max(part.start_ps, selected_.start_ps);
  part.end_ps = std::min(part.end_ps, selected_.end_ps);
  if (part.ps() <= 0) return;
  // What is compiled inside a compilation is part of it, and two tracers may show the same one.
  const bool overlaps = open_ && part.start_ps < open_->end_ps;
  const bool is_next_stage = open_ && stage > open_stage_ && part.function == open_->function;
  if (!overlaps && !is_next_stage) {
    Finish();
    open_ = part;
    open_->end_ps = part.start_ps;
  }
  if (part.end_ps <= open_->end_ps) return;
  open_->busy_ps += part.end_ps - std::max(part.start_ps, open_->end_ps);
  open_->end_ps = part.end_ps;
  open_stage_ = overlaps ? std::max(stage, open_stage_) : stage;
  open_is_cut_ = is_cut;
}

void CompilationList::Finish() {
  const std::optional<Compilation> done = std::exchange(open_, std::nullopt);
  // JAX also traces functions that it does not go on to compile, as for eval_shape.
  if (!done || (open_stage_ != Stage::kMakingCode && !open_is_cut_)) return;
  if (signs_.compilations.size() < max_kept_) {
    signs_.compilations.push_back(*done);
  } else {
    signs_.compilations_until_ps = std::min(signs_.compilations_until_ps, done->start_ps);
  }
}

}  // namespace planetrace::report
