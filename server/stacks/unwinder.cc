#include "server/stacks/unwinder.h"

#include <algorithm>
#include <cstring>

#include "server/stacks/record_parts.h"

namespace planetrace {
namespace {

constexpr size_t kMostNativeFrames = 512;
constexpr int kMostGuessedSteps = 16384;  // For all the guesses of one stack.
constexpr uint64_t kWordBytes = 8;
// Whether a call leaves its return address at the very top of the callee's frame.
constexpr bool kCallPushesReturnAddress = kOwnElfMachine == EM_X86_64;

class Unwinding {
 public:
  Unwinding(const AddressSpace& space, const StackCopy& stack) : space_(space), stack_(stack) {}

  NativeTrace Run() {
    NativeTrace trace;
    std::optional<Frame> frame = FrameWith(stack_.head.registers, /*follows_call=*/false);
    while (frame && frame->where.library != nullptr && trace.frames.size() < kMostNativeFrames) {
      if (!trace.frames.empty()) MarkInterpreterLoop(*frame, trace.frames.back());
      const AddressSpace::Location& where = frame->where;
      trace.frames.push_back(where.module ? where.module->FrameAt(where.address) : *where.library);
      const Step step = StepByRule(*frame);
      trace.is_whole = step.outcome == Outcome::kOutermost;
      if (trace.is_whole) trace.frames.back().role = CodeRole::kThreadStart;
      frame = step.outcome == Outcome::kUnknown ? GuessCaller(*frame) : step.caller;
    }
    return trace;
  }

 private:
  struct Frame {
    abi::NativeRegisters registers;
    AddressSpace::Location where;
    NativeModule::Instruction instruction;
  };
  enum class Outcome {
    kCaller,
    kOutermost,
    kBeyondCopy,
    kUnknown,  // The rule is missing, or needs a register that is.
    kFault,    // The rule leads to no return address.
  };
  struct Step {
    Outcome outcome;
    std::optional<Frame> caller;
  };

  // A call may be a function's last instruction, so a caller is looked up one byte back.
  Frame FrameWith(const abi::NativeRegisters& registers, bool follows_call) const {
    Frame frame{registers, space_.Locate(registers.pc - (follows_call ? 1 : 0))};
    if (frame.where.module != nullptr) {
      frame.instruction = frame.where.module->InstructionAt(frame.where.address);
    }
    return frame;
  }

  // The compiler moves rare paths out of the loop, and in a stripped CPython they have no name.
  static void MarkInterpreterLoop(const Frame& caller, NativeFrame& callee) {
    const std::optional<CallSite>& call = caller.instruction.call;
    if (callee.role == CodeRole::kInterpreter && call && call->target &&
        call->target == caller.where.module->InterpreterLoop()) {
      callee.role = CodeRole::kInterpreterLoop;
    }
  }

  uint64_t AddressOf(abi::StackWord word) const {
    return stack_.head.registers.sp + word.index() * kWordBytes;
  }
  auto FirstWordFrom(uint64_t address) const {
    return std::ranges::partition_point(
        stack_.words, [&](abi::StackWord word) { return AddressOf(word) < address; });
  }
  // 0 for a word that the copy lacks.
  uint64_t Load(uint64_t address) const {
    const auto word = FirstWordFrom(address);
    return word != stack_.words.end() && AddressOf(*word) == address ? word->value() : 0;
  }

  // 0 if it is not known.
  uint64_t Evaluate(const FrameRule::Value& value, const abi::NativeRegisters& registers,
                    uint64_t cfa) const {
    const uint64_t bases[] = {0, cfa, registers.sp, registers.fp, registers.other};
    const uint64_t base = bases[static_cast<size_t>(value.base)];
    if (base == 0) return 0;
    if (!value.is_loaded) return base + value.offset;
    const uint64_t word = Load(base + value.offset);
    return word == 0 ? 0 : word + value.addend;
  }

  Step StepByRule(const Frame& frame) const {
    if (!frame.instruction.rule) return {Outcome::kUnknown};
    const FrameRule& rule = *frame.instruction.rule;
    const abi::NativeRegisters& registers = frame.registers;
    if (rule.is_outermost) return {Outcome::kOutermost};
    uint64_t cfa = Evaluate(rule.cfa, registers, 0);
    // After a guess on arm64 only the frame pointer is known. It points to where it was saved.
    if (registers.sp == 0 && registers.fp != 0 && rule.fp.is_loaded) {
      cfa = registers.fp - rule.fp.offset;
    }
    if (cfa == 0) return {Outcome::kUnknown};
    if (cfa < registers.sp) return {Outcome::kFault};
    const abi::NativeRegisters caller{
        .pc = Evaluate(rule.return_address, registers, cfa) & abi::StackWord::kValueMask,
        .sp = cfa,
        .fp = Evaluate(rule.fp, registers, cfa),
        .other = Evaluate(rule.other, registers, cfa)};
    if (caller.pc == 0 && !rule.return_address.is_loaded) return {Outcome::kUnknown};
    if (caller.pc == 0 && cfa - stack_.head.registers.sp > stack_.head.copied_bytes) {
      return {Outcome::kBeyondCopy};
    }
    Frame next = FrameWith(caller, !rule.is_signal_frame);
    if (next.where.library == nullptr || (cfa == registers.sp && caller.pc == registers.pc)) {
      return {Outcome::kFault};
    }
    return {Outcome::kCaller, next};
  }

  // The caller, if the return address is at `slot`. A frame pointer is saved just below that.
  Frame CallerAt(uint64_t slot, bool has_frame_pointer) const {
    return FrameWith(
        {.pc = Load(slot),
         .sp = kCallPushesReturnAddress ? slot + kWordBytes : 0,
         .fp = has_frame_pointer || !kCallPushesReturnAddress ? Load(slot - kWordBytes) : 0},
        /*follows_call=*/true);
  }

  bool UnwindsWithoutFault(Frame frame) {
    while (--guessed_steps_left_ > 0) {
      const Step step = StepByRule(frame);
      if (!step.caller) return step.outcome != Outcome::kFault;
      frame = *step.caller;
    }
    return false;
  }

  // A call of another function may still have led here, by a jump at that function's end.
  enum class Evidence { kNone, kCallsAnother, kCallsAny, kCallsIt };

  static Evidence EvidenceFor(const Frame& caller, const Frame& callee) {
    const std::optional<CallSite>& call = caller.instruction.call;
    if (!call) return Evidence::kNone;
    if (!call->target) return Evidence::kCallsAny;
    if (caller.where.module != callee.where.module) return Evidence::kNone;
    if (callee.instruction.function_start) {
      return call->target == callee.instruction.function_start ? Evidence::kCallsIt
                                                               : Evidence::kCallsAnother;
    }
    const NativeFrame called = callee.where.module->FrameAt(*call->target);
    const NativeFrame running = callee.where.module->FrameAt(callee.where.address);
    return called.has_symbol && called.function->name == running.function->name
               ? Evidence::kCallsIt
               : Evidence::kCallsAnother;
  }

  // Where the return address is if the frame has a frame pointer. 0 if that cannot be told.
  uint64_t LikelySlot(const Frame& frame) const {
    const auto& [registers, where, instruction] = frame;
    if (!instruction.rule) return registers.fp > registers.sp ? registers.fp + kWordBytes : 0;
    if (!kCallPushesReturnAddress || instruction.rule->cfa.base != FrameRule::Value::Base::kFp) {
      return 0;
    }
    return registers.sp +
           BytesBelowFramePointer(where.module->file(), *instruction.function_start) + kWordBytes;
  }

  std::optional<Frame> GuessCaller(const Frame& frame) {
    const uint64_t lowest = frame.registers.sp != 0 ? frame.registers.sp : frame.registers.fp;
    if (lowest == 0) return std::nullopt;
    const uint64_t likely = LikelySlot(frame);
    const bool has_frame_pointer = frame.instruction.rule && likely != 0;
    std::optional<Frame> at_likely = CallerAt(likely, /*has_frame_pointer=*/true);
    const Evidence evidence = EvidenceFor(*at_likely, frame);
    if (evidence == Evidence::kNone || !UnwindsWithoutFault(*at_likely)) at_likely.reset();
    if (at_likely && has_frame_pointer && evidence >= Evidence::kCallsAny) return at_likely;

    // Only a call of this very function outweighs the likely slot. Without a rule that can only be
    // below it, since the frame pointer then may be that of a frame further out.
    for (auto word = FirstWordFrom(lowest); word != stack_.words.end(); ++word) {
      const uint64_t slot = AddressOf(*word);
      if (--guessed_steps_left_ <= 0 || (at_likely && !has_frame_pointer && slot >= likely)) break;
      const bool is_among_locals = has_frame_pointer && slot < likely;
      const Evidence needed =
          at_likely || is_among_locals ? Evidence::kCallsIt : Evidence::kCallsAny;
      const Frame caller = CallerAt(slot, has_frame_pointer);
      if (EvidenceFor(caller, frame) >= needed && UnwindsWithoutFault(caller)) return caller;
    }
    return at_likely;
  }

  const AddressSpace& space_;
  const StackCopy& stack_;
  int guessed_steps_left_ = kMostGuessedSteps;
};

}  // namespace

std::optional<StackCopy> StackCopy::Parse(absl::string_view bytes) {
  StackCopy stack;
  if (!TakePart(bytes, stack.head)) return std::nullopt;
  const size_t count = bytes.size() / sizeof(abi::StackWord);
  if (count > abi::kMaxStackWords || bytes.size() % sizeof(abi::StackWord) != 0)
    return std::nullopt;
  stack.words.resize(count);
  std::ranges::copy(bytes, reinterpret_cast<char*>(stack.words.data()));
  if (!std::ranges::is_sorted(stack.words, {}, &abi::StackWord::index)) return std::nullopt;
  return stack;
}

NativeTrace Unwind(const AddressSpace& space, const StackCopy& stack) {
  return Unwinding(space, stack).Run();
}

}  // namespace planetrace
