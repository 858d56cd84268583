#include "client/import/flight/pickle_reader.h"

#include <bit>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

// The names are those of Python's module pickletools.
enum PickleOpcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStopOpcode = '.',
  kPop = '0',
  kPopMark = '1',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNoneOpcode = 'N',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kLong4 = 0x8b,
  kShortBinUnicode = 0x8c,
  kBinUnicode8 = 0x8d,
  kBinBytes8 = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kMemoize = 0x94,
  kFrameOpcode = 0x95,
  kByteArray8 = 0x96,
};

constexpr std::pair<uint8_t, const char*> kOpcodesThatRunCode[] = {
    {'c', "GLOBAL"}, {0x93, "STACK_GLOBAL"}, {'R', "REDUCE"},  {'b', "BUILD"},
    {'i', "INST"},   {'o', "OBJ"},           {0x81, "NEWOBJ"}, {0x92, "NEWOBJ_EX"},
    {'P', "PERSID"}, {'Q', "BINPERSID"},     {0x82, "EXT1"},   {0x83, "EXT2"},
    {0x84, "EXT4"}};

class PickleMachine {
 public:
  explicit PickleMachine(absl::string_view bytes) : size_(bytes.size()), rest_(bytes) {}

  absl::StatusOr<DataTree> Run() && {
    while (true) {
      const size_t at = size_ - rest_.size();
      const auto opcode = static_cast<uint8_t>(Number(1));
      if (opcode == kStopOpcode && Depth() > 0) break;
      const bool is_valid = Execute(opcode);
      if (is_cut_) {
        return absl::DataLossError(absl::StrCat("cut short after ", Plural(size_, "byte")));
      }
      if (!is_valid) return FaultOf(opcode, at);
      if (tree_.IsFull() || stack_.size() + marks_.size() + memo_.size() > DataTree::kMaxValues) {
        return TooManyValuesError();
      }
    }
    tree_.root = stack_.back();
    return std::move(tree_);
  }

 private:
  using Id = DataTree::Id;
  using Kind = DataTree::Kind;

  static absl::Status FaultOf(uint8_t opcode, size_t at) {
    for (const auto& [code, name] : kOpcodesThatRunCode) {
      if (code != opcode) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("a pickle that would run code (", name, " at byte ", at,
                       "), and only plain data is read, as the flight recorder writes it"));
    }
    return absl::DataLossError(absl::StrCat("damaged at byte ", at));
  }

  // False if the instruction is unknown, or the stack does not hold what it needs.
  bool Execute(uint8_t opcode) {
    switch (opcode) {
      case kProto:
        return Number(1) <= 5;
      case kFrameOpcode:  // It only says how much can be read at once.
        Number(8);
        return true;
      case kMark:
        marks_.push_back(static_cast<uint32_t>(stack_.size()));
        return true;
      case kPop:
        return Drop(1);
      case kPopMark:
        return Drop(PopMark());
      case kNoneOpcode:
        return Push(DataTree::kNone);
      case kNewTrue:
      case kNewFalse:
        return Push(tree_.AddInteger(opcode == kNewTrue ? 1 : 0));
      case kBinInt1:
      case kBinInt2:
        return Push(tree_.AddInteger(static_cast<int64_t>(Number(opcode == kBinInt1 ? 1 : 2))));
      case kBinInt:
        return PushSigned(4);
      case kLong1:
      case kLong4:
        return PushSigned(Number(opcode == kLong1 ? 1 : 4));
      case kBinFloat:
        return Push(tree_.AddReal(std::bit_cast<double>(__builtin_bswap64(Number(8)))));
      case kShortBinUnicode:
      case kShortBinString:
      case kShortBinBytes:
        return Push(tree_.AddText(Take(Number(1))));
      case kBinUnicode:
      case kBinString:
      case kBinBytes:
        return Push(tree_.AddText(Take(Number(4))));
      case kBinUnicode8:
      case kBinBytes8:
      case kByteArray8:
        return Push(tree_.AddText(Take(Number(8))));
      case kEmptyList:
      case kEmptyTuple:
      case kEmptySet:
        return Push(tree_.AddContainer(Kind::kList));
      case kEmptyDict:
        return Push(tree_.AddContainer(Kind::kDictionary));
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return Gather(opcode - kTuple1 + 1);
      case kTuple:
      case kFrozenSet:
        return Gather(PopMark());
      case kAppend:
        return Fill(Kind::kList, 1);
      case kAppends:
      case kAddItems:
        return Fill(Kind::kList, PopMark());
      case kSetItem:
        return Fill(Kind::kDictionary, 2);
      case kSetItems:
        return Fill(Kind::kDictionary, PopMark());
      case kBinPut:
      case kLongBinPut:
        return Remember(Number(opcode == kBinPut ? 1 : 4));
      case kMemoize:
        return Remember(memo_.size());
      case kBinGet:
      case kLongBinGet: {
        const auto found = memo_.find(static_cast<uint32_t>(Number(opcode == kBinGet ? 1 : 4)));
        return found != memo_.end() && Push(found->second);
      }
      default:
        return false;
    }
  }

  absl::string_view Take(uint64_t count) {
    is_cut_ = is_cut_ || count > rest_.size();
    if (is_cut_) return {};
    const absl::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  // The lowest byte comes first.
  uint64_t Number(size_t bytes) {
    uint64_t number = 0;
    int shift = 0;
    for (const char byte : Take(bytes)) {
      number |= uint64_t{static_cast<uint8_t>(byte)} << shift;
      shift += 8;
    }
    return number;
  }

  bool Push(Id id) {
    stack_.push_back(id);
    return true;
  }

  // An integer of over 64 bits reads as None.
  bool PushSigned(uint64_t bytes) {
    if (bytes > 8) {
      Take(bytes);
      return Push(DataTree::kNone);
    }
    const uint64_t unused_bits = (64 - 8 * bytes) % 64;
    return Push(
        tree_.AddInteger(static_cast<int64_t>(Number(bytes) << unused_bits) >> unused_bits));
  }

  // How many values lie above the last mark. No instruction reaches below it.
  size_t Depth() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  // Returns how many values lay above it, or more than any stack holds if there was no mark.
  size_t PopMark() {
    if (marks_.empty()) return SIZE_MAX;
    const size_t count = Depth();
    marks_.pop_back();
    return count;
  }

  bool Drop(size_t count) {
    if (count > Depth()) return false;
    stack_.resize(stack_.size() - count);
    return true;
  }

  // Replaces the top values with a list of them.
  bool Gather(size_t count) {
    if (count > Depth()) return false;
    const Id list = tree_.AddContainer(Kind::kList);
    tree_.Append(list, std::span(stack_).last(count));
    return Drop(count) && Push(list);
  }

  // Moves the top values into the container below them.
  bool Fill(Kind kind, size_t count) {
    if (count >= Depth() || (kind == Kind::kDictionary && count % 2 != 0)) return false;
    const Id container = stack_[stack_.size() - count - 1];
    if (tree_.KindOf(container) != kind) return false;
    tree_.Append(container, std::span(stack_).last(count));
    return Drop(count);
  }

  bool Remember(uint64_t index) {
    if (Depth() == 0) return false;
    memo_[static_cast<uint32_t>(index)] = stack_.back();
    return true;
  }

  const size_t size_;
  absl::string_view rest_;
  bool is_cut_ = false;
  DataTree tree_;
  std::vector<Id> stack_;
  std::vector<uint32_t> marks_;  // How high the stack was at each.
  // The file chooses the indexes, so an array could be made to take any amount of memory.
  absl::flat_hash_map<uint32_t, Id> memo_;
};

}  // namespace

bool StartsAsPickle(absl::string_view head) {
  return head.size() >= 2 && static_cast<uint8_t>(head[0]) == kProto && head[1] >= 2 &&
         head[1] <= 5;
}

absl::StatusOr<DataTree> ReadPickle(absl::string_view bytes) { return PickleMachine(bytes).Run(); }

}  // namespace planetrace
