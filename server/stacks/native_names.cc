#include "server/stacks/native_names.h"

#include "absl/debugging/internal/demangle.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kLongestShortName = 160;

// For a symbol that is beyond the demangler: the identifiers at its start, which are the function's
// namespaces and name as far as the first template.
std::string LeadingIdentifiers(absl::string_view symbol) {
  static const LazyRE2 kStart = {"_ZZ*(?:N[rVKRO]*)?(St)?"};
  static const LazyRE2 kLength = {"L?([1-9][0-9]{0,2})"};
  re2::StringPiece rest(symbol.data(), symbol.size());
  std::string name;
  if (!RE2::Consume(&rest, *kStart, &name)) return "";
  if (!name.empty()) name = "std";
  for (size_t length = 0; RE2::Consume(&rest, *kLength, &length) && length <= rest.size();) {
    name.append(name.empty() ? "" : "::").append(rest.data(), length);
    rest.remove_prefix(length);
  }
  return name;
}

}  // namespace

// Abseil's demangler bounds its work, and gives no arguments. The output of __cxa_demangle can grow
// exponentially with the length of a hostile symbol.
std::string ShortFunctionName(absl::string_view symbol) {
  // Rust mangles as C++ does, but with a hash at the end and escapes for punctuation.
  static const LazyRE2 kNoise = {R"(<>|\(\)$|\[abi:\w+\]|::h[0-9a-f]{16}$|#\d+)"};
  const bool is_rust = absl::StartsWith(symbol, "_ZN") && absl::StrContains(symbol, "17h");
  std::string name(symbol.substr(0, symbol.find_first_of(is_rust ? "@" : ".@", 1)));
  if (absl::StartsWith(name, "_Z")) {
    char text[4 * kLongestShortName];
    const std::string demangled =
        absl::debugging_internal::Demangle(name.c_str(), text, sizeof text)
            ? text
            : LeadingIdentifiers(name);
    if (!demangled.empty()) name = demangled;
    name = absl::StrReplaceAll(name, {{"(anonymous namespace)::", ""},
                                      {"_GLOBAL__N_1::", ""},
                                      {"__cxx11::", ""},
                                      {"()::", "::"},
                                      {"{lambda()", "{lambda"},
                                      {"_$LT$", "<"},
                                      {"$LT$", "<"},
                                      {"$GT$", ">"},
                                      {"$u20$", " "},
                                      {"$u7b$", "{"},
                                      {"$u7d$", "}"},
                                      {"..", "::"}});
    RE2::GlobalReplace(&name, *kNoise, "");
    if (absl::EndsWith(name, "operator")) name += "()";
  }
  return name.substr(0, kLongestShortName);
}

CodeRole RoleOfLibrary(absl::string_view path) {
  static const LazyRE2 kRuntime = {
      R"((^|/)(\[vdso\]|ld[-.]|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+|jemalloc|mimalloc)[-.]|libtcmalloc)[^/]*$)"};
  static const LazyRE2 kInterpreter = {R"(/(lib|platform-)?python[0-9.]*[dmt]*(\.so[0-9.]*)?$|)"
                                       R"(/lib-dynload/|/libplanetrace[^/]*$|/_greenlet\.[^/]*$)"};
  static const LazyRE2 kForeignCall = {R"(/libffi[-.][^/]*$)"};
  const re2::StringPiece text(path.data(), path.size());
  if (RE2::PartialMatch(text, *kRuntime)) return CodeRole::kRuntime;
  if (RE2::PartialMatch(text, *kInterpreter)) return CodeRole::kInterpreter;
  return RE2::PartialMatch(text, *kForeignCall) ? CodeRole::kForeignCall : CodeRole::kWork;
}

CodeRole RoleOfFunction(absl::string_view symbol, absl::string_view name, CodeRole library) {
  // Some builds of CPython have these libraries linked in, and a program may have CPython linked
  // in.
  static const LazyRE2 kBesideInterpreter = {
      "(_Z|(deflate|inflate|crc32|adler32|longest_match|BZ2_|lzma_|ZSTD_|sqlite3|SSL_|EVP_)).*"};
  static const LazyRE2 kPlumbing = {
      "__Pyx_.*|(pybind11|nanobind)::.*|"
      "std::(_Function_handler|function|__invoke\\w*|thread::_\\w+|__future_base|_Bind)(::.*)?|"
      // The layers of PyTorch's dispatcher, between an operator's call and its kernel.
      "c10::(impl::(wrap_kernel|make_boxed|Boxed|call_functor).*|Dispatcher::.*|function_ref::.*|"
      "(Boxed|callUnboxed)?Kernel.*)|"
      "at::(_ops::.*|redispatch::.*|wrapper_.*|native::DispatchStub.*)|"
      "at::(TensorIteratorBase|internal)::(serial_)?for_each.*|"
      "torch::(autograd::VariableType|ADInplaceOrView)::.*|"
      // Its bindings, and autograd's engine.
      "THPEngine_run_backward|torch::autograd::(THPVariable_.*|(python::Python)?Engine::.*|"
      "Node::operator.*|generated::.*_apply_functional.*)"};
  const re2::StringPiece text(name.data(), name.size());
  if (library == CodeRole::kInterpreter) {
    if (name == kInterpreterLoopSymbol) return CodeRole::kInterpreterLoop;
    if (absl::StartsWith(name, "ffi_call")) return CodeRole::kForeignCall;
    if (absl::StartsWith(name, "planetrace::") || absl::StartsWith(name, "greenlet::") ||
        !RE2::FullMatch({symbol.data(), symbol.size()}, *kBesideInterpreter)) {
      return library;
    }
  } else if (library != CodeRole::kWork) {
    return library;
  }
  return RE2::FullMatch(text, *kPlumbing) ? CodeRole::kPlumbing : CodeRole::kWork;
}

}  // namespace planetrace
