#pragma once

#include <algorithm>
#include <utility>
#include <vector>

namespace planetrace::analysis {

// Keeps the first `limit` items by `Before`, in whatever order they are added. With `keeps_latest`
// it is the last.
template <typename Item, typename Before>
class Earliest {
 public:
  explicit Earliest(size_t limit, bool keeps_latest = false)
      : limit_(limit), keeps_latest_(keeps_latest) {}

  void Add(const Item& item) {
    items_.push_back(item);
    if (items_.size() >= 2 * limit_) Trim();
  }

  // Whether any item did not fit.
  bool overflowed() const { return has_trimmed_ || items_.size() > limit_; }

  // Returns the items in order, and keeps none.
  std::vector<Item> Take() {
    Trim();
    std::sort(items_.begin(), items_.end(), Before());
    return std::exchange(items_, {});
  }

 private:
  void Trim() {
    if (items_.size() <= limit_) return;
    const auto end = items_.begin() + static_cast<std::ptrdiff_t>(limit_);
    std::nth_element(items_.begin(), end, items_.end(), [this](const Item& a, const Item& b) {
      return keeps_latest_ ? Before()(b, a) : Before()(a, b);
    });
    items_.erase(end, items_.end());
    has_trimmed_ = true;
  }

  size_t limit_;
  bool keeps_latest_;
  std::vector<Item> items_;
  bool has_trimmed_ = false;
};

}  // namespace planetrace::analysis
