#include "proto/analysis/stable_names.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "re2/re2.h"

namespace planetrace::analysis {
namespace {

struct Rewrite {
  LazyRE2 pattern;
  const char* replacement;
};

const Rewrite kGeneratedNames[] = {
    // The cells of Jupyter and Colab, IPython, Databricks and marimo.
    {{R"((?:ipykernel|xpython)_[\d*]+/[\w-]+\.py)"}, "cell.py"},
    {{R"(ipython-input-[\w-]+)"}, "cell"},
    {{R"(\bcommand-[\d-]+)"}, "cell"},
    {{R"(__marimo__cell_\w+)"}, "cell"},
    // The modules of torch.fx, and TensorFlow's AutoGraph and traced functions.
    {{R"((<eval_with_key>)\.\d+)"}, R"(\1)"},
    {{R"((__autograph_generated_file)\w+)"}, R"(\1)"},
    {{R"((__inference_\w+)_\d+)"}, R"(\1)"},
    // torch.compile numbers its graphs and kernels, and names files by a hash in base 32.
    {{R"((__compiled_fn|__resume_at)_\w+)"}, R"(\1)"},
    {{R"((Torch-Compiled Region): [\d/]+)"}, R"(\1)"},
    {{R"(\b(triton_\w+_fused\w*)_\d+\b)"}, R"(\1)"},
    {{R"(\b[a-z][a-z2-7]{51}\b)"}, "*"},
    // Any address, UUID or other hash.
    {{R"(0x[0-9a-fA-F]{6,})"}, "*"},
    {{R"([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{16,})"}, "*"},
    // Python 3.13 and later number each input of `python -c` and of the prompt.
    {{R"(<(string|stdin|python-input)-\d+>)"}, R"(<\1>)"},
};

// Few names need any rewrite, and one pass shows that.
bool HasGeneratedPart(const std::string& name) {
  static const auto& any =
      *new RE2(absl::StrJoin(kGeneratedNames, "|", [](std::string* all, const Rewrite& rewrite) {
        all->append(rewrite.pattern->pattern());
      }));
  return RE2::PartialMatch(name, any);
}

}  // namespace

std::string WithoutAddresses(std::string name) {
  static const LazyRE2 kObjectAddress = {" at 0x[0-9a-fA-F]+>"};
  if (absl::StrContains(name, " at 0x")) RE2::GlobalReplace(&name, *kObjectAddress, ">");
  return name;
}

std::string WithoutTemporaryNames(std::string name) {
  static const LazyRE2 kTemporary = {R"(/(tmp)[a-z0-9_]{8}\b|/(ipykernel_)\d+\b)"};
  if (absl::StrContains(name, '/')) RE2::GlobalReplace(&name, *kTemporary, R"(/\1\2*)");
  return name;
}

std::string StableName(std::string name) {
  name = WithoutTemporaryNames(WithoutAddresses(std::move(name)));
  if (!HasGeneratedPart(name)) return name;
  for (const Rewrite& rewrite : kGeneratedNames) {
    RE2::GlobalReplace(&name, *rewrite.pattern, rewrite.replacement);
  }
  return name;
}

}  // namespace planetrace::analysis
