#include "server/stacks/machine_code.h"

#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace planetrace {
namespace {

// 0 if the code ends first.
int32_t Int32At(absl::string_view code, size_t at) {
  int32_t number = 0;
  if (at + sizeof number <= code.size()) memcpy(&number, code.data() + at, sizeof number);
  return number;
}

}  // namespace

#ifdef __aarch64__

std::optional<CallSite> CallBefore(const ElfFile& file, uint64_t address) {
  const auto instruction_at = [&file](uint64_t at) {
    return static_cast<uint32_t>(Int32At(file.ReadAtAddress(at, 4), 0));
  };
  const uint32_t call = instruction_at(address - 4);
  if ((call & 0xfefff000) == 0xd63f0000) return CallSite{};    // blr, and its signed forms
  if ((call & 0xfc000000) != 0x94000000) return std::nullopt;  // bl
  const uint64_t target = address - 4 + (static_cast<int32_t>(call << 6) >> 4);
  // An entry of the linkage table begins with `adrp x16`, which may follow a `bti c`.
  const uint32_t first = instruction_at(instruction_at(target) == 0xd503245f ? target + 4 : target);
  if ((first & 0x9f00001f) == 0x90000010) return CallSite{};
  return CallSite{target};
}

// Call frame information there addresses a frame by the stack pointer, unless its size varies.
uint32_t BytesBelowFramePointer(const ElfFile& /*file*/, uint64_t /*function_start*/) { return 0; }

#else

namespace {

constexpr absl::string_view kEndbr64 = "\xf3\x0f\x1e\xfa";

// Whether `code` is one `call r/m64` without its prefixes: FF /2.
bool IsIndirectCall(absl::string_view code) {
  const auto modrm = static_cast<uint8_t>(code[1]);
  if (code[0] != '\xff' || (modrm >> 3 & 7) != 2) return false;
  const int mode = modrm >> 6;
  const bool has_sib = mode != 3 && (modrm & 7) == 4;
  if (has_sib && code.size() < 3) return false;
  const bool has_no_base = mode == 0 && (code[has_sib ? 2 : 1] & 7) == 5;
  const size_t displacement_bytes = mode == 1 ? 1 : mode == 2 || has_no_base ? 4 : 0;
  return code.size() == (has_sib ? 3 : 2) + displacement_bytes;
}

bool IsLinkageTableEntry(absl::string_view code) {
  absl::ConsumePrefix(&code, kEndbr64);
  absl::ConsumePrefix(&code, "\xf2");           // bnd
  return absl::StartsWith(code, "\xff\x25") ||  // jmp *offset(%rip)
         absl::StartsWith(code, "\x41\xbb");    // mov $index, %r11d, with which mold begins
}

}  // namespace

std::optional<CallSite> CallBefore(const ElfFile& file, uint64_t address) {
  constexpr size_t kLongestCall = 7;
  constexpr size_t kDirectCall = 5;
  const std::string code = file.ReadAtAddress(address - kLongestCall, kLongestCall);
  if (code.size() != kLongestCall) return std::nullopt;
  if (code[kLongestCall - kDirectCall] == '\xe8') {
    const uint64_t target = address + Int32At(code, kLongestCall - 4);
    const std::string callee = file.ReadAtAddress(target, 8);
    if (IsLinkageTableEntry(callee)) return CallSite{};
    if (!callee.empty()) return CallSite{target};
  }
  for (size_t at = 0; at + 2 <= kLongestCall; ++at) {
    if (IsIndirectCall(absl::string_view(code).substr(at))) return CallSite{};
  }
  return std::nullopt;
}

// Compilers mix other instructions into a prologue, and this does not decode them. So the result is
// a guess, which the caller must check.
uint32_t BytesBelowFramePointer(const ElfFile& file, uint64_t function_start) {
  constexpr size_t kPrologueBytes = 96;
  const std::string code = file.ReadAtAddress(function_start, kPrologueBytes);
  const size_t begin = code.find("\x48\x89\xe5");             // mov %rsp, %rbp
  const size_t short_sub = code.find("\x48\x83\xec", begin);  // sub $imm8, %rsp
  const size_t long_sub = code.find("\x48\x81\xec", begin);   // sub $imm32, %rsp
  const size_t sub = std::min(short_sub, long_sub);
  if (sub == code.npos || sub + 4 > code.size()) return 0;
  uint32_t bytes = sub == short_sub ? static_cast<uint8_t>(code[sub + 3]) : Int32At(code, sub + 3);
  const absl::string_view between = absl::string_view(code).substr(begin, sub - begin);
  // Pushes of %rbx and of %r12 to %r15.
  for (const char* push : {"\x53", "\x41\x54", "\x41\x55", "\x41\x56", "\x41\x57"}) {
    if (absl::StrContains(between, push)) bytes += 8;
  }
  return bytes;
}

#endif

}  // namespace planetrace
