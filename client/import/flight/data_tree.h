// The plain data of a pickle or a JSON document: numbers, texts, lists and dictionaries.
//
// A pickle may refer to one value many times, and a list may hold itself. Nothing is copied for
// that, and nothing here recurses. Reading is rationed too, by the number of values in the tree, so
// a small file cannot stand for an amount of work that would never end.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace planetrace {

class DataTree {
 public:
  using Id = uint32_t;
  enum class Kind : uint8_t { kNone, kInteger, kReal, kText, kList, kDictionary };

  static constexpr Id kNone = 0;
  // Counts each value, and each place in a list or dictionary.
  static constexpr size_t kMaxValues = 1 << 24;

  DataTree() { nodes_.emplace_back(); }

  // True and False are 1 and 0. A tuple is a list.
  Id AddInteger(int64_t value);
  Id AddReal(double value);
  Id AddText(absl::string_view text);
  Id AddContainer(Kind kind);
  // A dictionary takes keys and values in turn.
  void Append(Id container, std::span<const Id> items);
  bool IsFull() const { return values_ > kMaxValues; }

  // Each of these gives nothing for a value of another kind.
  Kind KindOf(Id id) const { return nodes_[id].kind; }
  // It also reads a real or a text that is a whole number.
  std::optional<int64_t> Integer(Id id) const;
  std::optional<double> Real(Id id) const;
  absl::string_view Text(Id id) const;
  std::span<const Id> List(Id id) const { return ItemsOf(id, Kind::kList); }
  std::span<const Id> KeysAndValues(Id id) const { return ItemsOf(id, Kind::kDictionary); }
  Id Find(Id dictionary, absl::string_view key) const;

  // Once this is true, all lists, dictionaries and texts read as empty.
  bool IsOverread() const {
    return reads_ > kReadsPerValue * (values_ + texts_.size() / 16 + 1024);
  }

  Id root = kNone;

 private:
  static constexpr size_t kReadsPerValue = 64;

  struct Node {
    Kind kind = Kind::kNone;
    uint32_t size = 0;  // Of a text.
    uint64_t bits = 0;  // A number, or a place in `texts_` or `items_`.
  };

  Id Add(Node node);
  std::span<const Id> ItemsOf(Id id, Kind kind) const;

  std::deque<Node> nodes_;
  std::deque<std::vector<Id>> items_;
  std::string texts_;
  size_t values_ = 0;
  mutable size_t reads_ = 0;
};

// Why a reader stops when its tree is full.
absl::Status TooManyValuesError();

// An error's message continues the words "FILE is".
absl::StatusOr<DataTree> ReadJsonTree(const std::string& text);

}  // namespace planetrace
