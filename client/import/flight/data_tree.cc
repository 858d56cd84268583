#include "client/import/flight/data_tree.h"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

#include <bit>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/import/json/json_object.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

class TreeBuilder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, TreeBuilder> {
 public:
  bool Null() { return Place(DataTree::kNone); }
  bool Bool(bool value) { return Place(tree.AddInteger(value ? 1 : 0)); }
  bool Double(double value) { return Place(tree.AddReal(value)); }
  bool RawNumber(const char* text, size_t size, bool /*copy*/) {
    if (int64_t integer = 0; absl::SimpleAtoi(WithoutZeroFraction({text, size}), &integer)) {
      return Place(tree.AddInteger(integer));
    }
    double real = 0;
    return absl::SimpleAtod({text, size}, &real) ? Double(real) : Null();
  }
  bool String(const char* text, size_t size, bool /*copy*/) {
    return Place(tree.AddText({text, size}));
  }
  bool StartObject() { return Open(DataTree::Kind::kDictionary); }
  bool StartArray() { return Open(DataTree::Kind::kList); }
  bool EndObject(size_t count) { return EndArray(count); }
  bool EndArray(size_t /*count*/) {
    open_.pop_back();
    return true;
  }

  DataTree tree;

 private:
  bool Place(DataTree::Id id) {
    if (open_.empty()) {
      tree.root = id;
    } else {
      tree.Append(open_.back(), {&id, 1});
    }
    return !tree.IsFull();
  }

  bool Open(DataTree::Kind kind) {
    const DataTree::Id id = tree.AddContainer(kind);
    const bool has_room = Place(id);
    open_.push_back(id);
    return has_room && open_.size() <= kMaxJsonDepth;
  }

  std::vector<DataTree::Id> open_;
};

}  // namespace

DataTree::Id DataTree::Add(Node node) {
  ++values_;
  nodes_.push_back(node);
  return static_cast<Id>(nodes_.size() - 1);
}

DataTree::Id DataTree::AddInteger(int64_t value) {
  return Add({.kind = Kind::kInteger, .bits = static_cast<uint64_t>(value)});
}

DataTree::Id DataTree::AddReal(double value) {
  return Add({.kind = Kind::kReal, .bits = std::bit_cast<uint64_t>(value)});
}

DataTree::Id DataTree::AddText(absl::string_view text) {
  const Id id = Add({Kind::kText, static_cast<uint32_t>(text.size()), texts_.size()});
  texts_.append(text.data(), text.size());
  return id;
}

DataTree::Id DataTree::AddContainer(Kind kind) {
  items_.emplace_back();
  return Add({.kind = kind, .bits = items_.size() - 1});
}

void DataTree::Append(Id container, std::span<const Id> items) {
  std::vector<Id>& all = items_[nodes_[container].bits];
  all.insert(all.end(), items.begin(), items.end());
  values_ += items.size();
}

std::optional<int64_t> DataTree::Integer(Id id) const {
  if (KindOf(id) == Kind::kInteger) return static_cast<int64_t>(nodes_[id].bits);
  if (int64_t number = 0; absl::SimpleAtoi(Text(id), &number)) return number;
  const std::optional<double> real = Real(id);
  if (!real || std::abs(*real) > 9e18 || *real != std::trunc(*real)) return std::nullopt;
  return static_cast<int64_t>(*real);
}

std::optional<double> DataTree::Real(Id id) const {
  const Node& node = nodes_[id];
  if (node.kind == Kind::kInteger) return static_cast<double>(static_cast<int64_t>(node.bits));
  const auto real = std::bit_cast<double>(node.bits);
  return node.kind == Kind::kReal && std::isfinite(real) ? std::optional(real) : std::nullopt;
}

absl::string_view DataTree::Text(Id id) const {
  const Node& node = nodes_[id];
  if (node.kind != Kind::kText || IsOverread()) return {};
  reads_ += node.size / 16;
  return {texts_.data() + node.bits, node.size};
}

std::span<const DataTree::Id> DataTree::ItemsOf(Id id, Kind kind) const {
  if (KindOf(id) != kind || IsOverread()) return {};
  const std::vector<Id>& items = items_[nodes_[id].bits];
  reads_ += 1 + items.size() / (kind == Kind::kDictionary ? 2 : 1);
  return items;
}

DataTree::Id DataTree::Find(Id dictionary, absl::string_view key) const {
  const std::span<const Id> items = KeysAndValues(dictionary);
  // Of two equal keys the later one counts, as in Python.
  for (size_t end = items.size(); end >= 2; end -= 2) {
    if (nodes_[items[end - 2]].size == key.size() && Text(items[end - 2]) == key) {
      return items[end - 1];
    }
  }
  return kNone;
}

absl::Status TooManyValuesError() {
  return absl::OutOfRangeError(
      absl::StrCat("past the limit of ", Plural(DataTree::kMaxValues, "value")));
}

absl::StatusOr<DataTree> ReadJsonTree(const std::string& text) {
  constexpr unsigned kFlags = rapidjson::kParseNumbersAsStringsFlag |
                              rapidjson::kParseNanAndInfFlag | rapidjson::kParseTrailingCommasFlag;
  TreeBuilder builder;
  rapidjson::StringStream stream(text.c_str());
  const rapidjson::ParseResult result = rapidjson::Reader().Parse<kFlags>(stream, builder);
  if (!result.IsError()) return std::move(builder.tree);
  if (builder.tree.IsFull()) return TooManyValuesError();
  if (result.Code() == rapidjson::kParseErrorTermination) {
    return absl::OutOfRangeError(absl::StrCat("nested past the limit of ", kMaxJsonDepth));
  }
  if (stream.Tell() >= text.size()) {
    return absl::DataLossError(absl::StrCat("cut short after ", Plural(text.size(), "byte")));
  }
  return absl::DataLossError(
      absl::StrCat("damaged at byte ", result.Offset(), ": ",
                   absl::StripSuffix(rapidjson::GetParseError_En(result.Code()), ".")));
}

}  // namespace planetrace
